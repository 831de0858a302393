"""Has Django use the compilers of `dml`."""

from collections.abc import Callable
from functools import cache

from django.db.backends.base.operations import BaseDatabaseOperations

from cacheguard.patches.dml import naming
from cacheguard.patches.patching import wrap


@cache
def install() -> None:
    # On the class, because a connection's first statement is compiled before the connection announces itself.
    wrap(BaseDatabaseOperations, "compiler", _find_compiler)


def _find_compiler(find: Callable[..., type], operations: BaseDatabaseOperations, compiler_name: str) -> type:
    return naming(compiler_name, find(operations, compiler_name))
