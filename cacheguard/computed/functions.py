"""The `@computed` decorator."""

import inspect
import pickle
from asyncio import _get_running_loop
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, TypeVar, overload

from asgiref.sync import iscoroutinefunction, sync_to_async

from cacheguard.computed.blocks import Block, Store, store
from cacheguard.computed.calls import Call, Output
from cacheguard.computed.causes import Cause, Why
from cacheguard.computed.contents import FLAT, Contents, Unkeyable, serial
from cacheguard.computed.surroundings import holds_request
from cacheguard.computed.trace import under
from cacheguard.conf import SECONDS
from cacheguard.core.clock import monotonic
from cacheguard.writes import staleness

F = TypeVar("F", bound=Callable[..., Any])
StandIns = Mapping[str, Callable[[Any], object]]

_NOT_GIVEN = object()


class _Function:
    def __init__(self, function: Callable[..., Any], timeout: float | None, stand_ins: StandIns) -> None:
        self.name = f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"
        self.timeout, self.stand_ins = timeout, stand_ins
        self.signature = inspect.signature(function)
        for name, stand_in in stand_ins.items():
            if name not in self.signature.parameters or not callable(stand_in):
                raise TypeError(
                    f"@computed: keys= takes the names of {self.name}'s parameters, each with a function, "
                    f"and not {name!r}: {stand_in!r}."
                )

    def arguments(self, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
        """Return the arguments by name, or what stands for them."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return {
            name: self.stand_ins[name](value) if name in self.stand_ins else value
            for name, value in bound.arguments.items()
        }

    def call(self, store: Store, args: tuple[object, ...], kwargs: dict[str, object]) -> "_Call | None":
        """Return None if the arguments can't be keyed."""
        given: object = args, kwargs
        has_request, began = False, monotonic()
        if self.stand_ins:
            given, bound = self.arguments(args, kwargs), self.signature.bind(*args, **kwargs).arguments
            has_request = any(holds_request(bound.get(name)) for name in self.stand_ins)
        try:
            return _Call(self, store, Contents(given), has_request, began)
        except Unkeyable as error:
            why = Why(Cause.UNKEYABLE, f"{self._culprit(args, kwargs)} ({error})")
            store.block("function", self.name).ran(why)
            return None

    def _culprit(self, args: tuple[object, ...], kwargs: dict[str, object]) -> str:
        for name, value in self.arguments(args, kwargs).items():
            try:
                Contents(value)
            except Unkeyable:
                return name
        return "the arguments"


class _Call(Call):
    def __init__(
        self, function: _Function, store: Store, arguments: Contents, has_request: bool, began: float
    ) -> None:
        super().__init__(store, (serial(function), arguments.digest), function.timeout)
        self._function, self._arguments = function, arguments
        self.has_stand_ins, self.began, self.evaluating = has_request, began, arguments.evaluating

    def block(self) -> Block:
        return self.store.block("function", self._function.name)

    def tokens(self) -> str:
        return self._arguments.text

    def output_of(self, result: object) -> Output | None:
        if self._arguments.has_changed():
            self.trace.decline(Cause.CHANGES_INPUT, "an argument")
            return None
        try:
            with under(self.trace):  # which evaluates the lazy objects in it
                return _output_of(result)
        except Exception as error:
            self.trace.decline(Cause.UNCOPYABLE, str(error) if type(error) is Unkeyable else "pickle fails")
            return None

    def result_of(self, value: Any) -> object:
        if type(value) is tuple:
            return value[0]
        result, instances = pickle.loads(value)
        for instance in instances:  # a save() must not undo what was committed before this call
            reads = staleness.reads_of(instance)
            staleness.set_reads(
                instance, [each._replace(stamp=(self.began, *each.stamp[1:])) for each in reads]
            )
        return result


def _output_of(result: object) -> Output:
    """A result that a caller could change is kept pickled, so that each gets a copy."""
    contents = Contents(result, is_result=True)
    if type(result) in FLAT:
        return Output((result,), len(contents.text), contents.digest)
    pickled = pickle.dumps((result, contents.instances()), pickle.HIGHEST_PROTOCOL)
    if Contents(pickle.loads(pickled)[0], is_result=True).digest != contents.digest:
        raise Unkeyable("pickle changes it")
    return Output(pickled, len(pickled), contents.digest)


def _decorate(function: Any, timeout: float | None, keys: StandIns) -> Callable[..., object]:
    if not callable(function) or isinstance(function, staticmethod | type):
        raise TypeError(
            "@computed goes directly on a function, below @classmethod, @staticmethod or @property, and "
            "takes its options by keyword: @computed(timeout=10)."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("@computed can't keep a generator. Return a list.")
    described = _Function(function, timeout, keys)

    def call(*args: object, **kwargs: object) -> object:
        found = None if _get_running_loop() else store()  # on the loop, no read could be asked again
        if found is None or (this := described.call(found, args, kwargs)) is None:
            return function(*args, **kwargs)
        return this.result(partial(function, *args, **kwargs))

    async def acall(*args: object, **kwargs: object) -> object:
        found = store()
        if found is None or (this := await sync_to_async(described.call)(found, args, kwargs)) is None:
            return await function(*args, **kwargs)
        return await this.aresult(partial(function, *args, **kwargs))

    return wraps(function)(acall if iscoroutinefunction(function) else call)


@overload
def computed(function: F, /) -> F: ...
@overload
def computed(*, timeout: float | None = ..., keys: StandIns = ...) -> Callable[[F], F]: ...
def computed(
    function: object = _NOT_GIVEN, /, *, timeout: float | None = None, keys: StandIns | None = None
) -> object:
    """Reuse a function's result for equal arguments, for as long as all that it read is unchanged.

    `keys` says what stands for an argument that can't be keyed: `keys={"request": lambda r: r.user.pk}`.
    """
    if timeout is not None and not SECONDS.accepts(timeout):
        raise ValueError(f"@computed: timeout must be {SECONDS.expected}, not {timeout!r}.")
    decorate = partial(_decorate, timeout=timeout, keys=dict(keys or {}))
    return decorate if function is _NOT_GIVEN else decorate(function)
