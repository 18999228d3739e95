"""TorchScript's built-ins on optionals, enums, devices and values of any type."""

from __future__ import annotations

import operator
import time
from typing import Any

from ivalue.errors import OperatorError
from ivalue.kernels.builtins.numbers import builtin, wrap_int64
from ivalue.tensors.devices import Device
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types.kinds import Kind
from ivalue.values.equality import hash_payload, is_same, kind_of, payloads_equal
from ivalue.values.objects import Object


@builtin("__is__")
def _is(left: Any, right: Any) -> bool:
    if left is None or right is None:
        return left is right or left is UNDEFINED or right is UNDEFINED
    kind = kind_of(left)
    return kind is kind_of(right) and is_same(kind, left, right)


@builtin("_unwrap_optional")
def _unwrap_optional(value: Any) -> Any:
    if value is None:
        raise OperatorError("Unwrapping null optional")
    return value


builtin("__isnot__")(lambda left, right: not _is(left, right))
builtin("prim::unchecked_unwrap_optional")(lambda value: value)
builtin("prim::IfThenElse")(lambda condition, then, otherwise: then if condition else otherwise)
builtin("prim::id")(lambda value: 0 if value is None else id(value))
builtin("prim::TimePoint")(time.monotonic_ns)


@builtin("hash", "generic")
def _hash(value: Any) -> int:
    return int(value) if isinstance(value, int) else wrap_int64(hash_payload(kind_of(value), value))


builtin("prim::EnumName")(operator.attrgetter("name"))
builtin("prim::EnumValue", "int float str")(operator.attrgetter("value"))
builtin("eq", "enum")(lambda left, right: payloads_equal(Kind.ENUM, left, right))
builtin("ne", "enum")(lambda left, right: not payloads_equal(Kind.ENUM, left, right))

builtin("device", "- with_index")(Device)
builtin("prim::type")(operator.attrgetter("type"))
builtin("prim::index")(operator.attrgetter("index"))
builtin("eq", "device")(lambda left, right: Device(left) == Device(right))
builtin("ne", "device")(lambda left, right: Device(left) != Device(right))

# Nothing is profiled, but a model that marks its sections still runs.
_SECTION = "__torch__.torch.classes.profiler._RecordFunction"
builtin("profiler::_record_function_enter_new")(lambda name, arguments: Object(_SECTION))
builtin("profiler::_record_function_enter")(lambda name, arguments: UNDEFINED)
builtin("profiler::_record_function_exit", "- _RecordFunction")(lambda section: None)

builtin("is_scripting")(lambda: True)
builtin("_get_tracing_state")(lambda: False)
builtin("has_torch_function")(lambda *values: False)
