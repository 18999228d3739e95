"""Callable operators: one overload, or all the overloads of a name."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cached_property, update_wrapper
from itertools import chain, repeat
from typing import Any

from ivalue.calls import registry
from ivalue.calls.backends import CHOICE, backends_of, leaves, split_choice, wrapped_to_torch
from ivalue.calls.cell_calls import CellCall, cells_in
from ivalue.calls.compiled_calls import CompiledShapes, Plan, Shape, always_refuses, shape_of
from ivalue.calls.failures import UnknownOperatorError, missing_kernel, unknown_operator
from ivalue.calls.introspection import SchemaSignature
from ivalue.calls.registry import Backend
from ivalue.errors import Attribute, BindError, ConversionError, brief, describe
from ivalue.operators.binding import ABSENT, Converter, boxer
from ivalue.operators.kernel_table import Function, Kernel, find_quantized_kernel
from ivalue.operators.schema_table import table_schemas
from ivalue.operators.schemas import Schema, choose_overload
from ivalue.stored import stable_name
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.types import model
from ivalue.types.model import Type
from ivalue.types.relations import has_variables, match_variables, substitute
from ivalue.values.box import IValue
from ivalue.values.cells import Cell

_MOST_SHAPES = 256


class _Dispatcher:
    """Runs a call the general way, and compiles the shapes of call that come again.

    `__call__` is a slot that holds the compiled function, so that a call goes straight to it.
    """

    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Function
    __signature__ = SchemaSignature()

    def __init__(self, own_kernel: Kernel | None = None) -> None:
        self._own_kernel = own_kernel
        self._compiled = CompiledShapes.empty()
        self._calls_of_shape: dict[Shape, int] = {}
        self.__call__ = lambda *args, **kwargs: self._call_generally(args, kwargs)

    def _schemas(self) -> Sequence[Schema]:
        raise NotImplementedError

    def _more_schemas(self) -> Sequence[Schema]:
        """Return all overloads, with those that are too slow to look for on each call."""
        return self._schemas()

    def _call_generally(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        while args and args[-1] is ABSENT:
            args = args[:-1]
        choice, kwargs = split_choice(self._schemas(), kwargs)
        is_due = self._is_worth_compiling((choice, *shape_of(args, kwargs)))
        if cells := cells_in((*args, *kwargs.values())):
            with CellCall(cells, args, kwargs) as call:
                memory = call.borrow_for(self._schema_for(call.args, call.kwargs))
                if is_due:
                    plan, _ = self._plan(call.args, call.kwargs, choice)
                    self._compile(plan, args, kwargs, choice)
                chosen = {CHOICE: choice} if choice else {}
                return memory.results(self.__call__(*call.args, **call.kwargs, **chosen))
        plan, values = self._plan(args, kwargs, choice)
        if is_due:
            self._compile(plan, args, kwargs, choice)
        return _run(plan, values, args, kwargs)

    def _is_worth_compiling(self, shape: Shape) -> bool:
        """Return True for a shape's 2nd, 4th, 8th and so on general call.

        A compiled shape comes here again only with what its function does not cover.
        """
        if len(self._calls_of_shape) >= _MOST_SHAPES and shape not in self._calls_of_shape:
            return False
        count = self._calls_of_shape[shape] = self._calls_of_shape.get(shape, 0) + 1
        return count > 1 and count.bit_count() == 1

    def _choose(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Schema, list[Any]]:
        schemas = self._schemas()
        try:
            return choose_overload(schemas, args, kwargs)
        except BindError:
            if len(more := self._more_schemas()) == len(schemas):
                raise
            return choose_overload(more, args, kwargs)

    def _schema_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Schema:
        return self._choose(args, kwargs)[0]

    def _plan(
        self, args: Sequence[Any], kwargs: dict[str, Any], choice: Backend | None
    ) -> tuple[Plan, list[Any]]:
        schema, values = self._choose(args, kwargs)
        if self._own_kernel is not None:
            return Plan(schema, self._own_kernel, "numpy", is_user_kernel=True), values
        return _choose_kernel(schema, values, choice), values

    def _compile(
        self,
        plan: Plan,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        choice: Backend | None,
    ) -> None:
        schemas = self._schemas()
        # An overload that another library gave to torch may be withdrawn, or come after ours.
        if plan.schema not in schemas:
            return
        earlier = schemas[: schemas.index(plan.schema)]
        if all(always_refuses(other, args, kwargs) for other in earlier):
            compiled = self._compiled.with_shape(plan, args, kwargs, choice, bool(earlier))
            if compiled is not None:
                self._compiled, self.__call__ = compiled, compiled.build(self._call_generally)


def _choose_kernel(schema: Schema, values: list[Any], choice: Backend | None) -> Plan:
    held = leaves(values)
    backends = backends_of(held) | ({choice} if choice else set())
    backend: Backend = "torch" if "torch" in backends else "numpy"
    kernel = registry.find_eager_implementation(schema, backend)
    if backend == "numpy" and any(isinstance(leaf, QuantizedTensor) for leaf in held):
        kernel = find_quantized_kernel(schema.full_name) or kernel
    if kernel is None and not backends and not table_schemas(schema.name):
        backend = "torch"  # only torch knows of this operator
        kernel = registry.find_eager_implementation(schema, backend)
    if len(backends) > 1 and not (kernel is not None and kernel.is_builtin):
        other = f'{CHOICE}="{choice}" and tensors of the other library' if choice else "both"
        problem = f"expected either NumPy arrays or torch tensors, got {other}"
        raise BindError(problem).within(str(schema))
    if kernel is None:
        raise missing_kernel(schema, backend)
    return Plan(schema, kernel, backend, registry.is_user_kernel(schema, kernel))


def _run(plan: Plan, values: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    schema = plan.schema
    if plan.backend == "torch" and not plan.kernel.is_builtin:
        return plan.run([wrapped_to_torch(value) for value in values])
    result = plan.run(values)
    if schema.is_mutable:
        # Conversion copies a list whose items must change, yet the caller's list is the one meant.
        given = schema.binder.arrange(args, kwargs)
        for argument, original, value in zip(schema.arguments, given, values, strict=False):
            if argument.is_mutable and isinstance(original, list) and original is not value:
                original[:] = value
    return result


class Overload(_Dispatcher):
    """One overload of an operator, or one method of a custom class. Call it as a function."""

    __wrapped__: Function

    def __init__(self, schema: Schema, own_kernel: Kernel | None = None) -> None:
        super().__init__(own_kernel)
        self.schema = schema
        self.__name__, self.__doc__ = schema.full_name.rpartition("::")[2], str(schema)

    def _schemas(self) -> Sequence[Schema]:
        return (self.schema,)

    def _schema_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Schema:
        return self.schema

    def stand_for(self, function: Function) -> None:
        """Take the name and the documentation of the Python function that implements this."""
        update_wrapper(self, function, updated=())
        self.__doc__ = self.__doc__ or str(self.schema)

    def call_boxed(self, stack: list[Any], *, tensors: Backend | None = None) -> None:
        """Pop one IValue for each argument off `stack`, and push one for each result.

        An overload with `...` takes the whole stack. A call that fails leaves the stack as it was.
        """
        schema = self.schema
        count = len(schema.arguments)
        if not isinstance(stack, list) or len(stack) < count:
            came = len(stack) if isinstance(stack, list) else describe(stack)
            raise BindError(f"expected a stack of {count} value(s), got {came}").within(str(schema))
        start = 0 if schema.is_vararg else len(stack) - count
        values = stack[start:]
        for at in self._fully_typed:
            if type(values[at]) is IValue:
                values[at] = values[at]._payload
        if schema.is_mutable and len(self._fully_typed) < count:
            values[:count] = _fitting_written_boxes(schema, values)
        kwargs = {CHOICE: tensors} if tensors else {}
        for name, default in self._keywords_from_last:
            # Kernels have their quickest path for calls that leave the defaults out.
            if (value := values.pop(count := count - 1)) is not default:
                kwargs[name] = value
        returned, boxers = self.__call__(*values, **kwargs), self._boxers
        if len(boxers) == 1 and not schema.is_varret:
            stack[start:] = (returned if type(returned) is Cell else boxers[0](returned),)
        elif (results := schema.results_in(returned)) and type(results[0]) is Cell:
            stack[start:] = results
        else:
            stack[start:] = list(map(operator.call, chain(boxers, repeat(IValue)), results))

    @cached_property
    def _keywords_from_last(self) -> list[tuple[str, object]]:
        keywords = [each for each in reversed(self.schema.arguments) if each.is_keyword_only]
        return [(each.name, each.default if each.has_default else ABSENT) for each in keywords]

    @cached_property
    def _fully_typed(self) -> list[int]:
        """The positions of the arguments whose boxes say nothing that the schema does not."""
        return [at for at, each in enumerate(self.schema.arguments) if _is_concrete(each.type)]

    @cached_property
    def _boxers(self) -> list[Converter]:
        return [boxer(result.declared_type, True) for result in self.schema.returns]

    def __reduce__(self) -> tuple[Any, ...]:
        return find_overload, (self.schema.full_name,)

    def __repr__(self) -> str:
        return f"<overload {self.schema}>"


def _fitting_written_boxes(schema: Schema, values: list[Any]) -> list[Any]:
    """Convert what a call may put into a boxed container, so that the box's type stays true."""
    bound: dict[str, Type] = {}
    pairs = list(zip(schema.arguments, values, strict=False))
    for argument, value in pairs:
        if argument.is_mutable and type(value) is IValue:
            match_variables(argument.type, value.type, bound)
    fitted = []
    for argument, value in pairs:
        is_open = has_variables(argument.type) and not argument.is_mutable
        try:
            if is_open and not isinstance(value, Cell):
                value = IValue(value, substitute(argument.type, bound))
        except ConversionError as error:
            refusal = BindError(error.args[0]).at(Attribute(argument.name), *error.path)
            raise refusal.within(str(schema)) from None
        fitted.append(value)
    return fitted


def _is_concrete(declared: Type) -> bool:
    if declared.parts:
        return all(map(_is_concrete, declared.parts))
    return declared.kind is not None or declared is model.SCALAR


class Operator(_Dispatcher):
    """All overloads of a name. A call runs the first that takes its arguments.

    Each overload is an attribute; the one that has no name is `default`.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self.__name__ = name, name.rpartition("::")[2]
        self.__doc__ = "\n".join(map(str, registry.schemas_of(name)))

    def _schemas(self) -> Sequence[Schema]:
        return registry.schemas_of(self._name) or self._more_schemas()

    def _more_schemas(self) -> Sequence[Schema]:
        schemas = registry.all_schemas_of(self._name)
        if not schemas:
            raise unknown_operator(self._name, registry.operator_names())
        return schemas

    def overloads(self) -> list[str]:
        """Return the names of the overloads, in the order in which a call tries them."""
        return [schema.overload_name or "default" for schema in self._more_schemas()]

    def __getattr__(self, name: str) -> Overload:
        if name.startswith("__"):
            raise AttributeError(name)
        overload = find_overload(self._name if name == "default" else f"{self._name}.{name}")
        vars(self)[name] = overload
        return overload

    def __dir__(self) -> list[str]:
        return ["overloads", *self.overloads()]

    def __reduce__(self) -> tuple[Any, ...]:
        return find_operator, (self._name,)

    def __repr__(self) -> str:
        return f"<operator {self._name}>"


_operators: dict[str, Operator] = {}
_overloads: dict[str, Overload] = {}


@stable_name()
def find_operator(name: str) -> Operator:
    """Return the operator called `aten::add`."""
    if name not in _operators and not registry.schemas_of(name):
        raise unknown_operator(name, registry.operator_names())
    return _operators.get(name) or _operators.setdefault(name, Operator(name))


@stable_name()
def find_overload(full_name: str) -> Overload:
    """Return the overload called `aten::add.Tensor`, or the default one of `aten::relu`."""
    schema = registry.find_schema(full_name)
    if schema is None:
        name, _, overload_name = full_name.partition(".")
        known = ", ".join(find_operator(name).overloads())
        missing = brief(overload_name or "default")
        raise UnknownOperatorError(f"{name} has no overload {missing}; it has {known}")
    if full_name not in _overloads or _overloads[full_name].schema != schema:
        _overloads[full_name] = Overload(schema)
    return _overloads[full_name]
