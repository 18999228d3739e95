"""Make a module of one model in an archive. Its graph is not lowered until it is needed."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ivalue.errors import FormatError, describe
from ivalue.exported.code import ExportedCode, Role
from ivalue.exported.module import ExportedModule
from ivalue.formats.pt2.fields import well_formed
from ivalue.formats.pt2.reader import SavedProgram
from ivalue.formats.reading import Access, Reading, UnreadFormatError
from ivalue.runtime import weights
from ivalue.runtime.module import new_object
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.tensors.devices import CPU, Device
from ivalue.tensors.info import tensor_info
from ivalue.tensors.tensor_record import MetaTensor
from ivalue.tensors.ties import view_key
from ivalue.types.model import ClassType


def load_program(saved: SavedProgram, reading: Reading) -> ExportedModule:
    """Return the module. Where its graph cannot be read, it still has its weights."""
    if reading.audit is not None:
        from ivalue.exported.audit import audit_program

        audit_program(saved, reading, reading.audit)
    elif saved.fault is not None:
        is_for_running = reading.access in (Access.OWNED, Access.MAPPED)
        if is_for_running and isinstance(saved.fault, UnreadFormatError):
            hint = "; ivalue.open gives its weights" * bool(saved.weights)
            raise UnreadFormatError(f"{saved.fault}{hint}")
        reading.account.notes.append(f"not read: the graph of {saved.name}: {saved.fault}")
    values = _tied(saved.constants | saved.weights)
    placed = (it.device for it in values.values() if is_torch_tensor(it) and not it.is_cpu)
    device = reading.device or Device(next((it for it in placed if it.type != "meta"), CPU))
    tensors: Any = reading.tensors
    fault = str(saved.fault or "") or _lack_of_data(values, device)
    code = ExportedCode(saved.text, fault, _roles(saved), tensors, device, saved.document)
    code.example_inputs = _checked_examples(saved.example_inputs)
    trainable = {
        id(it) for it in values.values() if is_tensor(it) and tensor_info(it).requires_grad
    }

    def make(name: str, path: str) -> ExportedModule:
        module = new_object(code, name, module_class=ExportedModule)
        assert isinstance(module, ExportedModule)
        held = vars(module)
        for key, declared in module._definition.attributes.items():
            is_module = isinstance(declared, ClassType)
            held[key] = make(declared.name, f"{path}{key}.") if is_module else values[path + key]  # type: ignore[attr-defined]
        names = frozenset(key for key, value in held.items() if id(value) in trainable)
        object.__setattr__(module, "_trainable", names)
        return module

    root = make(code.root.name, "")
    root._extra_files.update(saved.extra_files)
    for tensor in filter(is_torch_tensor, values.values()):
        tensor.requires_grad_(False)
    found = weights.contents(root)
    root._own_tree().adopt(found)
    weights.freeze(found)
    return root


def _tied(values: dict[str, Any]) -> dict[str, Any]:
    """Make tied weights one object. The graph reads only one of their names."""
    firsts: dict[Any, Any] = {}
    return {name: firsts.setdefault(view_key(value), value) for name, value in values.items()}


def _lack_of_data(values: dict[str, Any], device: Device) -> str:
    is_hollow = any(
        isinstance(it, MetaTensor) or (is_torch_tensor(it) and it.is_meta) for it in values.values()
    )
    return "it was exported without its weights" * (is_hollow and device.type != "meta")


def _roles(saved: SavedProgram) -> dict[str, Role]:
    declared: dict[str, str] = {}
    with suppress(FormatError), well_formed("the program"):
        for spec in (saved.document or {})["graph_module"]["signature"]["input_specs"]:
            for kind in spec.keys() & {"parameter", "buffer"}:
                declared[spec[kind][f"{kind}_name"]] = kind
    roles: dict[str, Role] = {}
    for name, value in saved.weights.items():
        is_parameter = is_tensor(value) and tensor_info(value).is_parameter
        role = declared.get(name, "parameter" if is_parameter else "buffer")
        roles[name] = "parameter" if role == "parameter" else "buffer"
    for name in saved.constants:
        roles.setdefault(name, "transient" if name in declared else "constant")
    for name, value in (saved.constants | saved.weights).items():
        if not is_tensor(value):
            roles[name] = "subclass" if name in saved.weights else "object"
    return roles


def _checked_examples(saved: Any) -> Any:
    match saved:
        case None:
            return None
        case (tuple() | list(), dict() | None):
            return saved[0], saved[1] or {}
    raise FormatError(f"expected arguments as the example inputs, got {describe(saved)}")
