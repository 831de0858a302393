PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
# For `make test`: the databases (by default, all that are installed), and arguments for pytest.
DB ?=
ARGS ?=

BIN := $(VENV)/bin
BENCH := $(VENV)-bench
NAUTOBOT := $(VENV)-nautobot

.PHONY: bench bench-check bench-nautobot help chaos conformance demo flash-sale test lint redis

help:
	@echo "make demo           serve the shop on 127.0.0.1 (PORT=$(PORT))"
	@echo "make flash-sale     send a crowd at the running demo, with and without the cache"
	@echo "make test           run the tests on every installed database (DB=postgresql ARGS='-k shop')"
	@echo "make chaos          check every read while processes and Redis fail (ARGS=--help)"
	@echo "make conformance    run Django's and other packages' tests with and without the cache (ARGS=--help)"
	@echo "make bench          measure it beside the plain ORM and other caches, on PostgreSQL (ARGS=--help)"
	@echo "make bench-nautobot measure it on Nautobot, a large REST API (ARGS=--help)"
	@echo "make bench-check    compare a django-oscar shop's pages with plain Django's, and count their SELECTs"
	@echo "make lint           run ruff and mypy"

demo: redis $(VENV)/requirements.installed
	@exec $(BIN)/python -m tools.demo --port $(PORT)

flash-sale: $(VENV)/requirements.installed
	@exec $(BIN)/python -m tools.flash_sale $(ARGS)

test: redis $(VENV)/requirements-dev.installed
	@$(BIN)/python -m tools.run_tests $(addprefix --db=,$(DB)) $(ARGS)

chaos: redis $(VENV)/requirements-dev.installed
	@$(BIN)/python -m chaos $(ARGS)

conformance: redis $(VENV)/requirements-dev.installed
	@$(BIN)/python -m conformance $(ARGS)

lint: $(VENV)/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# In an environment of its own, with the peers. django-cachex takes part on Python 3.14 and later.
bench: redis $(BENCH)/installed
	@$(BENCH)/bin/python -m bench $(ARGS)

bench-check: redis $(BENCH)/installed
	@$(BENCH)/bin/python -m bench.oscar --check --requests 100 plain cacheguard fragments

# Nautobot pins most of its dependencies, so it gets another.
bench-nautobot: redis $(NAUTOBOT)/installed
	@$(NAUTOBOT)/bin/python -m bench.nautobot $(ARGS)

$(BENCH)/installed: bench/requirements.txt
$(NAUTOBOT)/installed: bench/nautobot/requirements.txt
$(BENCH)/installed $(NAUTOBOT)/installed: requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -r $(filter bench/%,$^)
	@touch $@

redis:
	@tools/ensure-redis

$(VENV)/%.installed: %.txt requirements.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Name one like this: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || \
		{ echo "This Python can't make virtual environments. Run: sudo apt-get install python3-venv"; exit 1; }
	$(PYTHON) -m venv $(VENV)
