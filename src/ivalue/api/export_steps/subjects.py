"""The method to export with its example calls, for TorchScript and for `.pt2` programs.

Here a call is the list of the program's arguments after the module.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ivalue.api.export_steps.conditions import require_conditions
from ivalue.backends.onnx.values import Var
from ivalue.backends.onnx.writer import Writer
from ivalue.errors import BindError, UsageError, describe
from ivalue.exported.expressions import Expression, Symbol, evaluate, solved, variables_of
from ivalue.exported.module import ExportedModule
from ivalue.ir.guards import Check, Path, follow, with_item
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.passes.specialize.specializer import parameter_names
from ivalue.runtime.methods import ScriptMethod
from ivalue.runtime.programs import arguments_of, program_of_graph
from ivalue.types.model import TensorType
from ivalue.types.sizes import SymInt
from ivalue.values.tree.copying import deep_copy

Call = list[Any]
Example = Sequence[Any] | Mapping[str, Any]
Dynamic = Mapping[str, Mapping[int, str] | Sequence[int]]
_STEPS = (2, 4, 8, 16, 32)
_MOST_TRIED = 256


class Subject:
    """A TorchScript method."""

    needs_other_sizes = True
    """Nothing but a call shows that a size which the user names may vary."""

    def __init__(
        self, method: ScriptMethod, examples: Sequence[Example] | None, dynamic: Dynamic | None
    ) -> None:
        self.method = method
        if examples is not None and not isinstance(examples, list | tuple):
            raise UsageError(f"expected a list of example calls, got {describe(examples)}")
        self.calls = list(map(self._call, examples)) if examples else self._own_calls()
        with BUILD_LOCK:
            linker = method.owner._code.linker
            self._graph, calls = (
                linker.graph(method._function),
                [[method.owner, *it] for it in self.calls],
            )
            self.program = program_of_graph(self._graph, calls, self._sizes(dynamic or {}), linker)
        self.shapes = self._shapes()
        """What each size of each tensor argument is, by the path of the argument."""

    def _call(self, example: Example) -> Call:
        if not isinstance(example, list | tuple | Mapping):
            raise UsageError(
                f"expected each example to be a tuple of arguments, got {describe(example)}"
            )
        args, kwargs = ((), example) if isinstance(example, Mapping) else (example, {})
        return arguments_of(self.method, *self._as_bound(tuple(args), dict(kwargs)))[1:]

    def _as_bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return args, kwargs

    def _own_calls(self) -> list[Call]:
        try:
            return [self._call(())]
        except BindError:
            raise UsageError(f"expected example calls of {self.method.signature}") from None

    def _sizes(self, dynamic: Dynamic) -> dict[str, dict[int, str]]:
        """Name the dimensions that are only listed."""
        names = (f"d{n}" for n in range(1 << 30))
        return {
            argument: dict(dims) if isinstance(dims, Mapping) else {it: next(names) for it in dims}
            for argument, dims in dynamic.items()
        }

    def _shapes(self) -> dict[Path, Sequence[Expression]]:
        return {
            path: [Symbol(it.text) if isinstance(it, SymInt) else it or 0 for it in type.shape]
            for check, path, type in self.program.guards
            if check is Check.TYPE and isinstance(type, TensorType) and type.shape and path[0]
            if None not in type.shape
        }

    def fixed_arguments(self) -> dict[str, Any]:
        """Return the arguments that are no inputs of the file, with the values that it has."""
        return {
            self.program.name_of(path): expected
            for check, path, expected in self.program.guards
            if check in (Check.IS, Check.EQUALS) and path[0]
        }

    def add_checks(self, g: Writer, inputs: Mapping[Path, Var]) -> None:
        """Make the file refuse what the model does before its graph runs."""

    def run(self, module: Any, call: Call) -> Any:
        """Return what the program would, from the method of a fork of the model."""
        return module.get_method(self.method.name)(*map(deep_copy, call))

    def sizes_in(self, call: Call) -> dict[Any, int]:
        """Return the value of each symbol."""
        pairs = [
            zip(it, value_at(call, path).shape, strict=True) for path, it in self.shapes.items()
        ]
        return solved([pair for found in pairs for pair in found])

    def resized(self, call: Call, sizes: Mapping[Any, int]) -> Call:
        """Return a call with other sizes, by cutting its tensors short or repeating them."""
        for path, shape in self.shapes.items():
            array = value_at(call, path)
            for dim, size in enumerate(int(evaluate(it, sizes)) for it in shape):
                if size != array.shape[dim]:
                    array = np.take(array, range(size), dim, mode="wrap")
            call = with_item(call, (path[0] - 1, *path[1:]), array)
        return call


class ExportedSubject(Subject):
    """The method of a `.pt2` program, whose signature has its sizes."""

    needs_other_sizes = False

    def __init__(
        self, method: ScriptMethod, examples: Sequence[Example] | None, dynamic: Dynamic | None
    ) -> None:
        module: Any = method.owner
        if dynamic:
            raise UsageError("a .pt2 program says itself which of its sizes are dynamic")
        self._module, self._signature = module, module._code.signature
        if self._signature.merged:
            raise UsageError(
                "two arguments were one tensor at export, so the graph reads only one of them; "
                "export again with a tensor for each"
            )
        self._varying = [it for it in self._signature.inputs if it.name is not None]
        super().__init__(method, examples, None)

    def _as_bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Keyword arguments may be given in their places too."""
        names = self._signature.names
        is_by_name = self._signature.positional_count < len(args) <= len(names)
        return ((), dict(zip(names, args, strict=False))) if is_by_name else (args, kwargs)

    def _own_calls(self) -> list[Call]:
        if (saved := self._module.example_inputs) is not None:
            return [arguments_of(self.method, *saved)[1:]]
        # Some releases save no example.
        random, sizes = np.random.default_rng(0), [it.value for it in self._varying]
        sizes += [size for it in self._varying for size in it.shape]
        symbols = [symbol for size in sizes for symbol in variables_of(size)]
        for size in range(2, _MOST_TRIED if symbols else 3):
            values = dict.fromkeys(symbols, size)
            call = [_random_input(random, it, values) for it in self._varying]
            with suppress(BindError):
                return [self._call(self._nested(call))]
        raise UsageError("expected example calls, since the archive holds none")

    def _nested(self, call: Call) -> dict[str, Any]:
        given = iter(call)
        leaves = (it.value if it.name is None else next(given) for it in self._signature.inputs)
        return dict(self._signature.arguments.build(leaves))

    def _sizes(self, dynamic: Dynamic) -> dict[str, dict[int, str]]:
        """A size that is derived from others gets a name of its own, and a check."""
        names = parameter_names(self._graph)[1:]
        return {
            name: {
                dim: size.name if isinstance(size, Symbol) else f"input{at}_size{dim}"
                for dim, size in enumerate(it.shape)
                if any(variables_of(size))
            }
            for at, (name, it) in enumerate(zip(names, self._varying, strict=True))
            if it.dtype is not None
        }

    def _shapes(self) -> dict[Path, Sequence[Expression]]:
        return {(at,): it.shape for at, it in enumerate(self._varying, 1) if it.dtype is not None}

    def fixed_arguments(self) -> dict[str, Any]:
        constants = [it for it in self._signature.inputs if it.name is None]
        return {
            ".".join(map(str, it.path)): it.value for it in constants
        } | super().fixed_arguments()

    def add_checks(self, g: Writer, inputs: Mapping[Path, Var]) -> None:
        given = iter(inputs.get((at,), it) for at, it in enumerate(self.calls[0], 1))
        leaves = [it.value if it.name is None else next(given) for it in self._signature.inputs]
        require_conditions(g, self._signature, leaves)

    def run(self, module: Any, call: Call) -> Any:
        result = module(**self._nested(list(map(deep_copy, call))))
        self._signature.result.flatten(result, leaves := list[Any]())
        return tuple(leaves) if self._signature.result.kind else leaves[0]


def subject_of(
    method: ScriptMethod, examples: Sequence[Example] | None, dynamic: Dynamic | None
) -> Subject:
    is_exported = isinstance(method.owner, ExportedModule)
    return (ExportedSubject if is_exported else Subject)(method, examples, dynamic)


def _random_input(random: np.random.Generator, wanted: Any, values: Mapping[Any, int]) -> Any:
    if wanted.dtype is None:
        return evaluate(wanted.value, values)
    shape = [evaluate(size, values) for size in wanted.shape]
    is_exact = wanted.dtype.category in ("bool", "int")
    found = random.integers(0, 2, shape) if is_exact else random.standard_normal(shape)
    return np.asarray(found).astype(wanted.dtype.numpy)


def other_sizes(size: int) -> Iterator[int]:
    """Yield sizes to try in place of one, the cheapest first. Many models want a multiple."""
    nearby = [size - 1, size + 1, size // 2, *(size - it for it in _STEPS), size * 2]
    nearby += [size + it for it in _STEPS]
    return (it for it in dict.fromkeys(nearby) if it > 1 and it != size and size)


def value_at(call: Call, path: Path) -> Any:
    return follow(call[path[0] - 1], path[1:])
