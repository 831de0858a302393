"""The parts of `make bench`. Each prints its tables, and judges its figures."""
