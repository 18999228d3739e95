"""Python functions as kernels: infer their schemas, and check what they return."""

from __future__ import annotations

import enum
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ivalue.calls.compiled_calls import TENSOR_DTYPES
from ivalue.calls.failures import OperatorTypeError
from ivalue.calls.generated import FunctionBuilder
from ivalue.errors import Attribute, BindError, ConversionError, Error, RegistrationError, describe
from ivalue.operators.kernel_table import Function
from ivalue.operators.schemas import Schema
from ivalue.tensors.bridge import is_torch_tensor, to_torch_constant
from ivalue.types import model
from ivalue.types.dtypes import DType, Layout, MemoryFormat, QScheme
from ivalue.types.model import ClassType, TupleType, Type, TypeVariable
from ivalue.types.schema import Argument, freeze, without_optional
from ivalue.values.class_registry import find_by_type_name
from ivalue.values.conversion import convert, converter
from ivalue.values.inference import dict_like
from ivalue.values.known_classes import class_check
from ivalue.values.leaves import is_device
from ivalue.values.objects import Capsule, Object
from ivalue.values.tree.tuples import tuple_like
from ivalue.values.tree.walker import ATOMS
from ivalue.values.type_hints import to_type

Adapter = Callable[[Any], Any]

_EMPTY = inspect.Parameter.empty
_CONSTANTS: dict[Type, type[enum.Enum]] = {
    model.SCALAR_TYPE: DType,
    model.LAYOUT: Layout,
    model.MEMORY_FORMAT: MemoryFormat,
    model.QSCHEME: QScheme,
}


class Signature:
    """The arguments and result of an annotated function, as a schema has them."""

    def __init__(
        self, function: Function, scope: Mapping[str, Any], self_type: ClassType | None = None
    ) -> None:
        """`scope` holds local names that annotations may use. `self_type` is given for methods."""
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})
        self._scope = scope
        self._signature = _signature_of(function)
        parameters = list(self._signature.parameters.values())
        self.arguments: list[Argument] = []
        self.adapters: dict[int, Adapter] = {}
        """By position, what gives an argument the class that its annotation names."""
        if self_type is not None:
            if not parameters:
                raise RegistrationError(f"the method {self._name} does not take self")
            self.arguments.append(Argument("_0", self_type))
        for parameter in parameters[len(self.arguments) :]:
            self.arguments.append(self._argument(parameter))

    def result(self, if_missing: Type | None = None) -> Type:
        annotation = self._signature.return_annotation
        if annotation is _EMPTY and if_missing is not None:
            return if_missing
        return self._resolve(annotation, "the result")[1]

    def _argument(self, parameter: inspect.Parameter) -> Argument:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise RegistrationError(f"a schema cannot describe {parameter} of {self._name}")
        what = f"the argument {parameter.name!r}"
        annotation, declared = self._resolve(parameter.annotation, what)
        if (adapter := _adapter(annotation, without_optional(declared))) is not None:
            self.adapters[len(self.arguments)] = adapter
        has_default = parameter.default is not _EMPTY
        default = self._default(parameter.default, declared, what) if has_default else None
        is_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        return Argument(parameter.name, declared, has_default, default, is_keyword_only)

    def _resolve(self, annotation: Any, what: str) -> tuple[Any, Type]:
        if annotation is _EMPTY:
            raise RegistrationError(f"{what} of {self._name} has no annotation")
        try:
            annotation = self._evaluate(annotation)
            return annotation, to_type(annotation)
        except (Error, NameError) as error:
            raise RegistrationError(f"{what} of {self._name}: {error}") from None

    def _evaluate(self, annotation: Any) -> Any:
        if annotation is typing.Self:
            annotation = "Self"
        holder = SimpleNamespace(__annotations__={"it": annotation})
        try:
            hints = typing.get_type_hints(holder, self._globals, dict(self._scope), True)
        except (NameError, SyntaxError, TypeError, AttributeError):
            # It may be the text of a type, such as "int[2]"; any word is a type variable there.
            if not isinstance(annotation, str):
                raise
            declared = to_type(annotation.strip("'\""))
            if (unknown := _unknown_name(declared)) is not None:
                raise NameError(f"the name {unknown!r} is not defined or registered") from None
            return declared
        return hints["it"]

    def _default(self, default: Any, declared: Type, what: str) -> Any:
        try:
            payload = convert(default, declared)
        except ConversionError as error:
            raise RegistrationError(f"the default of {what} of {self._name}: {error}") from None
        frozen = (
            None if default is None else str(payload) if is_device(payload) else freeze(payload)
        )
        if not _is_constant(frozen):
            raise RegistrationError(
                f"the default of {what} of {self._name} must be a constant, got {describe(default)}"
            )
        return frozen


def _signature_of(function: Function) -> inspect.Signature:
    try:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            # An annotation may name its own class without quotes, before that name is bound.
            return inspect.signature(function, annotation_format=Format.FORWARDREF)
        return inspect.signature(function)
    except (TypeError, ValueError):
        raise RegistrationError(f"expected a Python function, got {describe(function)}") from None


def _unknown_name(declared: Type) -> str | None:
    if isinstance(declared, TypeVariable):
        return declared.name
    if isinstance(declared, ClassType) and not declared.name.startswith("__torch__."):
        return declared.name
    return next(filter(None, map(_unknown_name, declared.parts)), None)


def _is_constant(frozen: Any) -> bool:
    if isinstance(frozen, tuple):
        return all(map(_is_constant, frozen))
    return type(frozen) in ATOMS or isinstance(frozen, enum.Enum)


def _adapter(annotation: Any, declared: Type) -> Adapter | None:
    """A kernel is given a dtype as its number; a function that asks for a dtype should get one."""
    classes = [each for each in (annotation, *typing.get_args(annotation)) if type(each) is not str]
    torch_class = next((cls for cls in classes if getattr(cls, "__module__", "") == "torch"), None)
    if declared is model.DEVICE and torch_class is not None:
        return lambda device: torch_class(str(device))
    if declared is model.SCALAR_TYPE and np.dtype in (*classes, *map(typing.get_origin, classes)):
        return lambda code: DType(code).numpy
    constant: Any = _CONSTANTS.get(declared)
    if constant is not None and torch_class is not None:
        return lambda code: to_torch_constant(constant(code))
    return constant if constant in classes else None


def as_kernel(function: Function, schema: Schema, adapters: Mapping[int, Adapter]) -> Function:
    """Return `function` as a kernel of `schema` that checks what it returns."""
    names = [f"a{at}" for at in range(len(schema.arguments))]
    rest = ["*rest"] * schema.is_vararg
    code = FunctionBuilder(
        function=function,
        checked=_result_checker(schema),
        ndarray=np.ndarray,
        tensor_dtypes=TENSOR_DTYPES,
        is_torch_tensor=is_torch_tensor,
    )
    for at, argument in enumerate(schema.arguments):
        inner = without_optional(argument.type)
        adapter = partial(_instance_of, inner) if isinstance(inner, ClassType) else adapters.get(at)
        if adapter is not None:
            code.add(f"if a{at} is not None: a{at} = {code.constant(adapter, 'adapt')}(a{at})")
    passed = [code.passing(schema.arguments, names)] if _takes_keywords(function, schema) else names
    code.add(f"result = function({', '.join(filter(None, passed + rest))})")
    if _result_type(schema) is model.TENSOR:
        code.add("if type(result) is ndarray and result.dtype in tensor_dtypes: return result")
        code.add("if is_torch_tensor(result): return result")
    else:
        fits = code.constant(class_check(_result_type(schema)).one, "fits")
        code.add(f"if {fits}(result): return result")
    code.add("return checked(result)")
    return code.build("run", names + rest)


def _instance_of(declared: ClassType, value: Any) -> Any:
    """Return the instance of a registered class, which may come as the Object of its capsule."""
    entry = find_by_type_name(declared.name)
    if entry is None or type(value) is entry.cls:
        return value
    capsule = vars(value).get("capsule") if type(value) is Object else None
    if isinstance(capsule, Capsule) and type(capsule.value) is entry.cls:
        return capsule.value
    raise BindError(f"expected an instance of {entry.cls.__qualname__}, got {describe(value)}")


def _takes_keywords(function: Function, schema: Schema) -> bool:
    """Whether keyword-only arguments go by name. A function may take all by position instead."""
    try:
        signature = _signature_of(function)
    except RegistrationError:
        if callable(function):  # many built-ins do not tell their signature
            return True
        raise
    count = schema.binder.positional_count
    for by_position in count, len(schema.arguments):
        try:
            signature.bind(
                *range(by_position), **{each.name: 0 for each in schema.arguments[by_position:]}
            )
        except TypeError:
            continue
        return by_position == count
    raise RegistrationError(f"a function of {signature} cannot take the arguments of {schema}")


def _result_type(schema: Schema) -> Type:
    """Return the type of all that a kernel returns."""
    types = [result.declared_type for result in schema.returns]
    if schema.is_varret:
        return model.ANY
    return model.NONE if not types else types[0] if len(types) == 1 else TupleType(types)


def _result_checker(schema: Schema) -> Adapter:
    declared = _result_type(schema)
    convert_result = converter(declared)

    def checked(result: Any) -> Any:
        try:
            if result is None and declared is model.TENSOR:  # a forgotten `return`
                raise ConversionError("expected Tensor, got None")
            return convert_result(_with_arrays(result, declared))
        except ConversionError as error:
            failure = OperatorTypeError(error.args[0]).at(Attribute("result"), *error.path)
            raise failure.within(str(schema)) from None

    return checked


def _with_arrays(result: Any, declared: Type) -> Any:
    """Make arrays of the scalars that NumPy reduces to, where tensors are declared."""
    match without_optional(declared), result:
        case model.TensorType(), np.generic():
            return np.asarray(result)
        case _ if not _holds_tensors(declared) or class_check(declared).one(result):
            return result
        case model.ListType(item), list() | tuple():
            return [_with_arrays(each, item) for each in result]
        case TupleType(items), list() | tuple() if len(result) == len(items):
            arrays = list(map(_with_arrays, result, items))
            return tuple_like(result, arrays) if isinstance(result, tuple) else arrays
        case model.DictType(_, item), dict():
            return dict_like(result, ((key, _with_arrays(v, item)) for key, v in result.items()))
    return result


def _holds_tensors(declared: Type) -> bool:
    return declared is model.TENSOR or any(map(_holds_tensors, declared.parts))
