"""The errors of calls: what a kernel's exception becomes, and what a missing operator raises."""

from __future__ import annotations

from ivalue.errors import Error, MissingOperatorError, OperatorError, brief
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.types.schema import FunctionSchema

_INTERPRETERS = ("prim::", "static_runtime::")


class UnknownOperatorError(MissingOperatorError, AttributeError):
    """No operator or overload has this name."""


class OperatorIndexError(OperatorError, IndexError):
    """An index or dimension is out of range."""


class OperatorKeyError(OperatorError, KeyError):
    """A dict has no such key."""


class OperatorZeroDivisionError(OperatorError, ZeroDivisionError):
    """A number was divided by zero."""


class OperatorValueError(OperatorError, ValueError):
    """An argument has the right type and a value that the operator refuses."""


class OperatorTypeError(OperatorError, TypeError):
    """An operator refuses a dtype, or returned what its schema does not allow."""


class OperatorMemoryError(OperatorError, MemoryError):
    """A result does not fit in memory."""


_BY_BUILT_IN: dict[type[Exception], type[OperatorError]] = {
    NotImplementedError: MissingOperatorError,
    IndexError: OperatorIndexError,
    KeyError: OperatorKeyError,
    ZeroDivisionError: OperatorZeroDivisionError,
    ValueError: OperatorValueError,
    TypeError: OperatorTypeError,
    MemoryError: OperatorMemoryError,
}


def operator_error(error: Exception, schema: FunctionSchema) -> Error:
    """Return what a kernel raised as one of our errors that is still the built-in that it was."""
    if isinstance(error, AttributeError) and isinstance(error.obj, TensorRecord):
        error = MissingOperatorError(f"expected a dense tensor, got {error.obj!r}")
    elif not isinstance(error, Error):
        matching = (ours for built_in, ours in _BY_BUILT_IN.items() if isinstance(error, built_in))
        cause, error = error, next(matching, OperatorError)(str(error) or type(error).__name__)
        error.__cause__ = cause
    return error.within(schema.full_name)


def unknown_operator(name: str, known: list[str]) -> UnknownOperatorError:
    """Build the error for a name that is not among `known`, with the nearest ones that are."""
    from difflib import get_close_matches

    nearest = get_close_matches(name[:200], known, cutoff=0.85)
    hint = f"; did you mean {' or '.join(nearest)}?" if nearest else ""
    return UnknownOperatorError(f"there is no operator {brief(name)}{hint}")


def missing_kernel(schema: FunctionSchema, backend: str) -> MissingOperatorError:
    """Build the error for an overload that nothing implements on this kind of tensor."""
    supply = f'register one with @ivalue.operator("{schema.full_name}")'
    if (schema.is_vararg or schema.is_varret) and schema.name.startswith(_INTERPRETERS):
        problem = "runs only as a node of a graph, whose attributes and outputs it reads"
    elif backend == "torch":
        problem = (
            f"has no kernel in the installed torch: import the library that has it, or {supply}"
        )
    else:
        problem = f'has no NumPy kernel: use torch tensors (or tensors="torch"), or {supply}'
    return MissingOperatorError(f"{schema.full_name} {problem}")
