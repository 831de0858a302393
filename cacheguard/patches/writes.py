"""Has Django use the compilers of `dml`."""

from collections.abc import Callable
from functools import cache

from django.db.backends.base.operations import BaseDatabaseOperations
from django.db.models.signals import post_save, pre_save

from cacheguard.orm import maintenance
from cacheguard.patches.dml import naming
from cacheguard.patches.patching import wrap
from cacheguard.writes import staleness


@cache
def install() -> None:
    # On the class, because a connection's first statement is compiled before the connection announces itself.
    wrap(BaseDatabaseOperations, "compiler", _find_compiler)
    connect_receivers()


def connect_receivers() -> None:
    pre_save.connect(staleness.refuse_old_values)
    pre_save.connect(maintenance.before_save)
    post_save.connect(maintenance.read_back)


def _find_compiler(find: Callable[..., type], operations: BaseDatabaseOperations, compiler_name: str) -> type:
    return naming(compiler_name, find(operations, compiler_name))
