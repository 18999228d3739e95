"""Write modules back as an archive that `torch.export.load` reads, in the newest schema."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ivalue.errors import ForeignError, UnsupportedValueError, brief
from ivalue.exported.audit import findings_of
from ivalue.exported.module import ExportedModule
from ivalue.exported.targets import overload_of
from ivalue.formats.pt2.fields import DTYPES, choice, member_of, well_formed
from ivalue.formats.pt2.writer import Model, Weight, write_export
from ivalue.formats.zip.writer import ZipWriter
from ivalue.operators.schema_table import operator_name, table_schemas
from ivalue.tensors.basics import dtype_of, is_tensor

_IN_STATE_DICT = ("parameter", "buffer", "subclass")


def write_programs(
    modules: Mapping[str, ExportedModule], archive: ZipWriter, keep_foreign: bool
) -> None:
    """Add all the records of some models to `archive`."""
    extra_files: dict[str, Any] = {}
    for module in modules.values():
        for name, content in module.extra_files.items():
            if extra_files.setdefault(name, content) != content:
                raise UnsupportedValueError(f"two models differ in the extra file {brief(name)}")
    models = {name: _model_of(module, keep_foreign) for name, module in modules.items()}
    write_export(archive, models, extra_files, keep_foreign)


def _model_of(module: ExportedModule, keep_foreign: bool) -> Model:
    code = module._code
    if module._definition is not code.root:
        raise UnsupportedValueError("a submodule has no graph; save the model, or its state_dict()")
    document = code.document
    with well_formed("the program"):
        found = findings_of(document, code.example_inputs)
        names = [name for name in found.names if not _is_custom_operator(name)]
        if (foreign := names + [text for _, text in found.texts]) and not keep_foreign:
            raise ForeignError(
                f"torch would run {brief(foreign[0])} to load this program; "
                "pass keep_foreign=True to write it back"
            )
        layouts = _layouts(document["graph_module"])
        model = Model(json.dumps(document).encode(), {}, {}, code.example_inputs)
        for name, role in code.roles.items():
            *path, last = name.split(".")
            owner = module
            for step in path:
                owner = vars(owner)[step]
            value, layout = vars(owner)[last], layouts.get(name)
            _require_fit(name, value, layout)
            device = layout["device"] if layout else {"type": "cpu", "index": None}
            is_object = role == "object" and layout is None
            table = model.weights if role in _IN_STATE_DICT else model.constants
            table[name] = Weight(
                value, role == "parameter", last in owner._trainable, device, is_object
            )
    return model


def _is_custom_operator(target: str) -> bool:
    """Torch only looks for such a name among what its user registered, so it always goes back."""
    overload = overload_of(target)
    return (
        overload is not None and "__" not in target and not table_schemas(operator_name(overload))
    )


def _layouts(module: Any) -> dict[str, Any]:
    """Return what the graph expects of each weight, by its dotted name."""
    tensors = module["graph"]["tensor_values"]
    return {
        held[f"{kind}_name"]: tensors.get(held["arg"]["name"])
        for kind, held in map(choice, module["signature"]["input_specs"])
        if f"{kind}_name" in held
    }


def _require_fit(name: str, value: Any, layout: Any) -> None:
    if layout is not None and is_tensor(value):
        dtype = member_of(DTYPES, layout["dtype"], "dtype")
        shape = [size.get("as_int") for size in layout["sizes"]]
        if dtype_of(value) is not dtype or (None not in shape and list(value.shape) != shape):
            raise UnsupportedValueError(
                f"the graph was exported for {dtype.name}{shape}, "
                f"and the weight is now {dtype_of(value).name}{list(value.shape)}"
            ).at(name)
