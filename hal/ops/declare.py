"""`@operation`, which turns one function into a `Backend` method and an entry of `OPERATIONS`.

The function has the method's signature and docstring, validates its arguments, and returns the record that kernels get.
The method is generated as source, as `dataclasses` does. That gives it the real signature, and lets it build the key of
the dispatch cache in one expression, which is most of what a repeated call costs.
"""

import dataclasses
import inspect
import linecache
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar, get_args

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from hal import checking
from hal.validation import key_of

P = ParamSpec("P")
Result = TypeVar("Result", covariant=True)


class Context(NamedTuple):
    """The first argument of an operation's function."""

    validate: bool  # False if a call with the same dispatch key has passed before
    workspace_bytes: int


class Record(Protocol[Result]):
    """What dispatch needs from the record of any operation."""

    @property
    def op(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def result(self) -> Result:
        """What the `Backend` method returns."""

    def options(self) -> dict[str, str]:
        """Return the options that this call sets, each with the words for it in a refusal."""

    def check_values(self) -> None:
        """Validate the values on the device, at the price of a sync."""

    def is_empty(self) -> bool:
        """Return whether there is no input to read, so that `fill_empty` runs in place of a kernel."""

    def fill_empty(self) -> None: ...


Call: TypeAlias = Record[Any]
Options: TypeAlias = Mapping[str, Callable[[Any], str | bool]]
"""By name, a function from a call to the words for that option in a refusal, or to False if it is not set."""

BATCH_INVARIANT: Options = {"batch_invariant": lambda call: call.batch_invariant and "batch_invariant=True"}


def updates_nothing(call: object) -> tuple[str, ...]:
    return ()


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    function: Callable[..., Call]
    option_tests: Options
    updates: Callable[[Any], tuple[str, ...]]
    defaults: Mapping[str, Any]

    @property
    def options(self) -> tuple[str, ...]:
        """The options that a kernel may list. `batch_invariant` is a claim of its own."""
        return tuple(name for name in self.option_tests if name != "batch_invariant")

    def prepare(self, workspace_bytes: int, **arguments: Any) -> Any:
        """Validate a call's arguments and return its record, with a new output if none is given."""
        return self.function(Context(True, workspace_bytes), **arguments)


OPERATIONS: dict[str, Operation] = {}
"""By the name of their hook and their `Backend` method."""


def options_of(call: Call) -> dict[str, str]:
    """Implement `Record.options`."""
    tests = OPERATIONS[call.op].option_tests
    return {name: words for name, test in tests.items() if isinstance(words := test(call), str)}


def operation(
    *,
    options: Options | None = None,
    updates: Callable[[Any], tuple[str, ...]] = updates_nothing,
    converts: Mapping[str, Callable[..., Any]] | None = None,
) -> Callable[[Callable[Concatenate[Context, P], Record[Result]]], Callable[Concatenate[Any, P], Result]]:
    """Declare an operation. Its function must take `kernel`, and ignore it.

    Args:
        options: What a call may ask of a kernel beyond the plain case.
        updates: From a call to the names of the arguments that it changes in place, beside `out`.
        converts: By argument, a function that replaces it before the dispatch key is made. It gets the arguments that
            its own parameters name.
    """

    def declare(function: Any) -> Any:
        _, *parameters = inspect.signature(function).parameters.values()
        arguments = [parameter for parameter in parameters if parameter.name != "kernel"]
        defaults = {argument.name: argument.default for argument in arguments if argument.default is not argument.empty}
        declared = Operation(function.__name__, function, options or {}, updates, defaults)
        OPERATIONS[declared.name] = declared
        return _make_method(declared, parameters, converts or {})

    return declare


METHOD = """\
def {name}{signature}:
{conversions}
    slot = None
    if not (is_dynamo_compiling() or is_exporting() or is_checking()):
        try:
            slot = self._find_launcher({name!r}, kernel, {key})
        except Exception:  # a malformed argument, which validation will put into words
            pass
        else:
            if (launch := slot.launch) is not None:
                launch(call := function(self._repeated, {arguments}))
                return call.result
    return self._dispatcher.run(operation, kernel, {{{by_name}}}, slot)
"""
TENSOR_KEY = "{0}.shape, {0}.stride(), {0}.dtype, {0}.device, {0}.data_ptr() & 127"  # as `key_of` gives it


def _make_method(declared: Operation, parameters: list[inspect.Parameter], converts: Mapping[str, Any]) -> Any:
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    arguments = [parameter for parameter in parameters if parameter.name != "kernel"]
    source = METHOD.format(
        name=declared.name,
        signature=inspect.Signature([own, *(parameter.replace(annotation=own.empty) for parameter in parameters)]),
        conversions="\n".join(
            f"    {name} = convert_{name}({', '.join(inspect.signature(convert).parameters)})"
            for name, convert in converts.items()
        ),
        key=", ".join(map(_key_source, arguments)),
        arguments=", ".join(f"{a.name}={a.name}" if a.kind is a.KEYWORD_ONLY else a.name for a in arguments),
        by_name=", ".join(f"{argument.name!r}: {argument.name}" for argument in arguments),
    )
    # These globals have no `__name__`: Dynamo would look for them in the module of that name.
    scope: dict[str, Any] = {f"convert_{name}": convert for name, convert in converts.items()}
    scope |= {"operation": declared, "function": declared.function, "key_of": key_of}
    scope |= {"is_dynamo_compiling": is_dynamo_compiling, "is_exporting": is_exporting}
    scope["is_checking"] = checking.active.get
    file = f"<hal.Backend.{declared.name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
    exec(compile(source, file, "exec"), scope)
    method = scope[declared.name]
    method.__doc__, method.__qualname__ = declared.function.__doc__, f"Backend.{declared.name}"
    method.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return method


def _key_source(argument: inspect.Parameter) -> str:
    """Return the source of an argument's part of the dispatch key. The usual types need no call of `key_of`."""
    name, annotation = argument.name, argument.annotation
    if annotation is torch.Tensor:
        return TENSOR_KEY.format(name)
    if annotation == torch.Tensor | None:
        return f"{name} is None or ({TENSOR_KEY.format(name)})"
    if hasattr(annotation, "dispatch_key"):
        return f"{name}.dispatch_key()"
    if all(
        kind in (int, float, bool, type(None)) or isinstance(kind, str) for kind in get_args(annotation) or [annotation]
    ):
        return f"type({name}), {name}"  # 1.0 and True equal 1, but are not valid in its place
    return f"{name} is None or key_of({name})"
