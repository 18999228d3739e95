"""Compile the shapes of call that an operator meets to straight-line code.

A shape is the number of positional arguments, the keywords, and the class of each argument and of
a list's first item. Once a call has gone the general way, its overload, back end and conversions
hold for every call of the same shape. The compiled function has a branch for each shape, which
also checks what a class leaves open (a dtype, the range of an integer), and hands any other call
back. Cells that hold tensors are borrowed in the branch, if the overload writes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ivalue.calls.backends import CHOICE
from ivalue.calls.cell_calls import cells_in, results_of_reading
from ivalue.calls.failures import operator_error
from ivalue.calls.generated import FunctionBuilder
from ivalue.calls.quiet import SILENT_CONTEXT
from ivalue.calls.registry import Backend
from ivalue.errors import BindError, ConversionError, OperatorError
from ivalue.operators.binding import ABSENT, Converter, is_wrapped_number
from ivalue.operators.kernel_table import Function, Kernel
from ivalue.operators.schemas import Schema
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import as_constant, is_torch_tensor
from ivalue.types import model
from ivalue.types.dtypes import DType, find_dtype
from ivalue.types.kinds import Kind
from ivalue.types.model import ClassType, ListType, OptionalType, TupleType, Type, UnionType
from ivalue.types.schema import Argument, without_optional
from ivalue.values.cells import Cell, end_borrow, start_borrow
from ivalue.values.identity_dict import CONTAINERS
from ivalue.values.known_classes import class_check
from ivalue.values.leaves import ATOM_TYPES, INT64, is_device
from ivalue.values.objects import Box, payload_of
from ivalue.values.tree.walker import ATOMS

Shape = tuple[object, ...]
General = Callable[[tuple[Any, ...], dict[str, Any]], Any]

TENSOR_DTYPES = {dtype.numpy for dtype in DType if hasattr(np, dtype.name)}
"""NumPy dtypes that are known to be torch's too. The rarer ones join as calls show them."""

_USUAL_DTYPES = list(map(np.dtype, ("float32", "float64", "int64", "int32", "bool")))
_MOST_BRANCHES = 16
_MOST_ARGUMENTS = 30  # each may nest three blocks, and Python allows a hundred
_NUMBERS = (bool, int, float, complex)
_TENSORLESS = {Kind.INT, Kind.DOUBLE, Kind.COMPLEX, Kind.BOOL, Kind.STRING, Kind.DEVICE}
# For each class, a value that converts to every type that any value of the class converts to.
_MOST_CONVERTIBLE = {bool: True, int: 1, float: 1.0, complex: 1 + 0j, str: "cpu", type(None): None}
_UNKNOWN: Any = object()


class Plan(NamedTuple):
    """What a call was found to need."""

    schema: Schema
    kernel: Kernel
    backend: Backend
    is_user_kernel: bool
    """The kernel is the program's function, so its exceptions and warnings pass untouched."""

    @property
    def needs_silence(self) -> bool:
        return not self.is_user_kernel and (self.backend == "numpy" or self.kernel.is_builtin)

    def run(self, values: Sequence[Any]) -> Any:
        if self.is_user_kernel:
            return self.kernel.run(*values)
        try:
            if self.needs_silence:
                return SILENT_CONTEXT.copy().run(self.kernel.run, *values)
            return self.kernel.run(*values)
        except Exception as error:
            failure = operator_error(error, self.schema)
            raise failure from failure.__cause__


def shape_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Shape:
    """Return a key that is equal for calls of one shape."""
    return *kwargs, *[
        (type(value), type(value[0])) if type(value) in (list, tuple) and value else type(value)
        for value in (*args, *kwargs.values())
    ]


def always_refuses(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether an overload refuses every call that has the shape of this one."""
    try:
        values = schema.binder.arrange(args, kwargs)
    except BindError:
        return True
    for argument, convert, value in zip(
        schema.arguments, schema.binder.converters, values, strict=False
    ):
        sample = _most_convertible(value)
        if sample is not _UNKNOWN and not _depends_on_all_items(argument.type):
            try:
                convert(sample)
            except ConversionError:
                return True
    return False


def _most_convertible(value: Any, is_item: bool = False) -> Any:
    if type(value) is Cell and not is_item:
        return _most_convertible(value._content)
    if isinstance(value, list | tuple) and not is_item:
        first = [_most_convertible(item, is_item=True) for item in value[:1]]
        if first and first[0] is _UNKNOWN:
            return _UNKNOWN
        return first if isinstance(value, list) else tuple(first)
    if type(value) is np.ndarray or is_torch_tensor(value):
        return np.ones(1, np.int64)
    if _is_constant(value):
        return value
    return _MOST_CONVERTIBLE.get(type(value), _UNKNOWN)


def _is_constant(value: Any) -> bool:
    return is_device(value) or as_constant(value) is not None


def _depends_on_all_items(declared: Type) -> bool:
    is_mixed = isinstance(declared, TupleType | UnionType)
    return is_mixed or any(map(_depends_on_all_items, declared.parts))


def _may_hold_tensors(declared: Type) -> bool:
    if declared.parts:
        return any(map(_may_hold_tensors, declared.parts))
    return declared is not model.SCALAR and declared.kind not in _TENSORLESS


def _ufunc_for(plan: Plan, count: int, dtype: np.dtype[Any]) -> np.ufunc | None:
    """Return the ufunc that a kernel calls for `count` arrays of `dtype` and default options."""
    if plan.kernel.shaped is None or not plan.kernel.takes_out:
        return None
    if any(argument.type is not model.TENSOR for argument in plan.schema.arguments[:count]):
        return None
    examples = [np.zeros(2, dtype) for _ in range(count)]
    defaults = [argument.default for argument in plan.schema.arguments[count:]]
    try:
        call = plan.kernel.shaped(*examples, *defaults)
    except OperatorError:
        return None
    if call is None or not isinstance(call.function, np.ufunc):
        return None
    return call.function if [*map(id, call.arguments)] == [*map(id, examples)] else None


class CompiledShapes(NamedTuple):
    """The branches so far of one operator's function. Adding one leaves this as it is."""

    code: FunctionBuilder
    branches: int = 0
    width: int = 0
    """The most positional arguments that a branch takes."""

    @classmethod
    def empty(cls) -> CompiledShapes:
        code = FunctionBuilder(
            absent=ABSENT,
            failure=operator_error,
            silent_context=SILENT_CONTEXT.copy,
            tensor_dtypes=TENSOR_DTYPES,
            is_wrapped_number=is_wrapped_number,
            ConversionError=ConversionError,
            Cell=Cell,
            start_borrow=start_borrow,
            end_borrow=end_borrow,
            results_of_reading=results_of_reading,
        )
        return cls(code)

    def with_shape(
        self,
        plan: Plan,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        choice: Backend | None,
        follows_others: bool,
    ) -> CompiledShapes | None:
        """Add a branch for calls shaped like this one; None if the shape does not decide the call.

        `follows_others` tells that earlier overloads were ruled out by the shape. A full function
        starts afresh, so that it follows a program whose calls change.
        """
        schema, binder = plan.schema, plan.schema.binder
        if len(args) > binder.positional_count or len(schema.arguments) > _MOST_ARGUMENTS:
            return None
        base = self if self.branches < _MOST_BRANCHES else self.empty()
        code = base.code.copy()
        branch = _Branch(code, plan, follows_others)
        names, values = branch.unpack(len(args), kwargs, choice), binder.arrange(args, kwargs)
        if cells := cells_in(values):
            given = [name for name, value in zip(names, values, strict=True) if type(value) is Cell]
            if schema.is_mutable or len(given) < len(cells):
                return None
            branch.borrow(given)
        passed = []
        for parts in zip(names, schema.arguments, values, binder.converters, strict=True):
            if (expression := branch.argument(*parts)) is None:
                return None
            passed.append(expression)
        branch.finish(passed, values)
        return CompiledShapes(code, base.branches + 1, max(base.width, len(args)))

    def build(self, general: General) -> Function:
        """Return the function. Other calls go to `general`, with ABSENT after their arguments."""
        code = self.code.copy()
        given = [f"a{at}" for at in range(self.width + 1)]
        code.add(f"return {code.constant(general, 'general')}(({', '.join(given)}, *more), kwargs)")
        parameters = [f"{name}=absent" for name in given]
        return code.build("call", [*parameters, "/", "*more", "**kwargs"])


class _Branch:
    """Writes one branch. Each check opens a block, so a call that fails it falls to the next."""

    def __init__(self, code: FunctionBuilder, plan: Plan, follows_others: bool) -> None:
        self._code = code
        self._plan = plan
        self._follows_others = follows_others
        self._indent = ""
        self._borrow_indent: str | None = None

    def _add(self, *lines: str) -> None:
        self._code.add(*(self._indent + line for line in lines))

    def _open(self, *lines: str) -> None:
        self._add(*lines)
        self._indent += "  "

    def _require(self, condition: str) -> None:
        self._open(f"if {condition}:")

    def unpack(self, count: int, kwargs: Mapping[str, Any], choice: Backend | None) -> list[str]:
        """Check the count and the keywords of a call, and return a name for each argument."""
        code = self._code
        keywords = {*kwargs, CHOICE} if choice else set(kwargs)
        given = f"kwargs.keys() == {code.constant(keywords, 'names')}" if keywords else "not kwargs"
        self._require(f"a{count} is absent and {given}")
        if choice:
            self._add(f"choice = kwargs[{CHOICE!r}]")
            self._require(f"type(choice) is str and choice == {code.constant(choice, 'backend')}")
        names = []
        for at, argument in enumerate(self._plan.schema.arguments):
            names.append(f"a{at}" if at < count else f"k{at}")
            if argument.name in kwargs:
                self._add(f"k{at} = kwargs[{code.constant(argument.name, 'name')}]")
        return names

    def borrow(self, names: list[str]) -> None:
        """Borrow these cells for reading, until the call returns or falls to the next branch."""
        self._require(" and ".join(f"type({name}) is Cell" for name in names))
        self._borrow_indent = self._indent
        self._open(f"held = start_borrow(cells := ({', '.join(names)},))", "try:")

    def argument(self, name: str, argument: Argument, value: Any, convert: Converter) -> str | None:
        """Add the checks of one argument, and return the expression that passes it on."""
        code, inner = self._code, without_optional(argument.declared_type)
        if value is ABSENT:
            return self._default(argument, convert)
        if value is None:
            self._require(f"{name} is None")
            return code.constant(convert(None))
        if type(value) is Cell:
            if inner is not model.TENSOR or not is_tensor(payload_of(value._content)):
                return None
            self._add(f"in_{name} = {name}._content")
            return self.argument(f"in_{name}", argument, value._content, convert)
        if isinstance(value, Box) and inner is model.TENSOR:
            self._require(self._class_check(name, value))
            self._add(f"in_{name} = {name}._payload")
            return self.argument(f"in_{name}", argument, value._payload, convert)
        takes_numbers = self._plan.schema.allows_numbers_as_tensors and inner is model.TENSOR
        if isinstance(value, np.ndarray) and not self._is_backends_tensor(value):
            return None
        target = model.SCALAR if takes_numbers and type(value) in _NUMBERS else inner
        if (check := self._exact_check(name, value, target)) is not None:
            if takes_numbers and type(value) is np.ndarray:
                check += f" and ({name}.ndim or not is_wrapped_number({name}))"
            self._require(check)
            return name
        if isinstance(inner, ListType):
            expression = self._list(name, value, inner)
            if expression is not None:
                return expression
        if isinstance(value, (Box, np.ndarray, *CONTAINERS)):
            hides_backend = _may_hold_tensors(inner) and not self._plan.kernel.is_builtin
            if hides_backend or argument.is_mutable:
                return None
        self._require(self._shape_check(name, value))
        converted, call = f"converted_{name}", f"{code.constant(convert, 'convert')}({name})"
        if isinstance(value, str | type | np.dtype) or _is_constant(value):
            # Programs pass the same dtype or device again and again, and these never change.
            seen, known = code.constant(value, "seen"), code.constant(convert(value))
            call = f"{known} if {name} is {seen} else {call}"
        self._open(f"try: {converted} = {call}", "except ConversionError: pass", "else:")
        return converted

    def _is_backends_tensor(self, array: Any) -> bool:
        is_taken = self._plan.backend == "numpy" or self._plan.kernel.is_builtin
        return is_taken and not is_wrapped_number(array)

    def _default(self, argument: Argument, convert: Converter) -> str:
        code, default = self._code, convert(argument.default)
        if not isinstance(default, list | tuple):
            return code.constant(default, "default")
        if isinstance(default, list) and ATOMS.issuperset(map(type, default)):
            return f"[*{code.constant(default, 'default')}]"
        return f"{code.constant(convert, 'convert')}({code.constant(argument, 'argument')}.default)"

    def _class_check(self, name: str, value: Any) -> str:
        return f"type({name}) is {self._code.constant(type(value), 'cls')}"

    def _shape_check(self, name: str, value: Any) -> str:
        check = self._class_check(name, value)
        if not isinstance(value, list | tuple) or not self._follows_others:
            return check
        if not value:
            return f"{check} and not {name}"
        return f"{check} and {name} and {self._class_check(f'{name}[0]', value[0])}"

    def _exact_check(self, name: str, value: Any, target: Type) -> str | None:
        """Return the condition on which a value of this class is a `target` just as it is."""
        cls = type(value)
        if target is model.TENSOR and cls is np.ndarray and find_dtype(value.dtype) is not None:
            TENSOR_DTYPES.add(value.dtype)
            usual = self._code.constant(value.dtype, "dtype")
            is_known = f"{name}.dtype is {usual} or {name}.dtype in tensor_dtypes"
            return f"{self._class_check(name, value)} and ({is_known})"
        is_instance = isinstance(target, ClassType) and class_check(target).one(value)
        if is_instance or (target is model.TENSOR and is_torch_tensor(value)):
            return self._class_check(name, value)
        is_number = target is model.SCALAR and cls in _NUMBERS
        if not is_number and (cls not in ATOM_TYPES or ATOM_TYPES[cls].kind is not target.kind):
            return None
        if cls is not int:
            return self._class_check(name, value)
        bounds = f"{INT64.start} <= {name} < {INT64.stop}"
        return f"type({name}) is int and {bounds}" if value in INT64 else None

    def _list(self, name: str, value: Any, target: ListType) -> str | None:
        item = without_optional(target.item)
        if not isinstance(value, list | tuple):
            check = self._exact_check(name, value, item) if type(value) in (int, float) else None
            if check is not None:
                self._require(check)
            return check and f"[{name}] * {target.size}"
        present = [each for each in value if each is not None]
        if not value:
            self._require(f"{self._class_check(name, value)} and not {name}")
        elif (
            len(set(map(type, present))) != 1
            or any(map(is_wrapped_number, present))
            or (check := self._exact_check("item", present[0], item)) is None
        ):
            return None
        else:
            # An empty list of tensors would not say which back end the call is for.
            self._require(self._shape_check(name, value) + f" and {name}" * (item is model.TENSOR))
            check = f"item is None or {check}" if isinstance(target.item, OptionalType) else check
            self._open(f"for item in {name}:", f"  if not ({check}): break", "else:")
        return name if isinstance(value, list) else f"[*{name}]"

    def _through_ufunc(self, passed: list[str], values: Sequence[Any]) -> str:
        """Emit `ufunc(...) if ... else `, which skips the kernel for arrays of one usual dtype.

        This saves about a sixth of a small call of `add`.
        """
        code, count = self._code, sum(value is not ABSENT for value in values)
        if {*map(type, values[:count])} != {np.ndarray}:
            return ""
        ufuncs = {dtype: _ufunc_for(self._plan, count, dtype) for dtype in _USUAL_DTYPES}
        if (ufunc := next(filter(None, ufuncs.values()), None)) is None:
            return ""
        dtypes = [dtype for dtype in ufuncs if ufuncs[dtype] is ufunc]
        arrays, first, rest = passed[:count], code.constant(dtypes[0]), code.constant(set(dtypes))
        fits = " is ".join(f"{name}.dtype" for name in arrays)
        fits = f"({fits} is {first} or {fits} in {rest})"  # a dtype is slow to hash
        direct = f"silent_context().run({code.constant(ufunc, 'ufunc')}, {', '.join(arrays)})"
        return f"{direct} if {fits} and {arrays[0]}.ndim else "

    def finish(self, passed: list[str], values: Sequence[Any]) -> None:
        plan, code = self._plan, self._code
        kernel, schema = code.constant(plan.kernel.run, "kernel"), code.constant(plan.schema)
        call = f"{kernel}({', '.join(passed)})"
        if plan.needs_silence:
            call = f"silent_context().run({', '.join([kernel, *passed])})"
            call = self._through_ufunc(passed, values) + call
        if self._borrow_indent is not None:
            call = f"results_of_reading({schema}, cells, {call})"
        if plan.is_user_kernel:
            self._add(f"return {call}")
        else:
            self._add("try:", f"  return {call}")
            self._add(f"except Exception as error: raise failure(error, {schema})")
        if self._borrow_indent is not None:
            code.add(f"{self._borrow_indent}finally: end_borrow(held)")
