"""Write the layout that `torch.export.save` has had since torch 2.9."""

from __future__ import annotations

import io
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ivalue.errors import UnsupportedValueError, brief
from ivalue.formats.picklers.libtorch_pickler import LibtorchPickler
from ivalue.formats.picklers.torch_pickler import TorchPickler
from ivalue.formats.pt2.fields import DTYPES, LAYOUTS, Json
from ivalue.formats.pt2.recognition import MARK
from ivalue.formats.zip.writer import ZipWriter
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.bridge import is_torch_tensor, to_numpy
from ivalue.tensors.packing import pack
from ivalue.tensors.torch_records import as_record
from ivalue.types.dtypes import DType, Layout

_DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
_STRIDED = next(number for number, layout in LAYOUTS.items() if layout is Layout.strided)


class Weight(NamedTuple):
    value: Any
    is_parameter: bool
    requires_grad: bool
    device: Json
    """Where the graph expects it."""
    is_object: bool
    """Whether it is of a TorchBind class, and no tensor of any kind."""


class Model(NamedTuple):
    program: bytes
    weights: dict[str, Weight]
    constants: dict[str, Weight]
    example_inputs: Any


def write_export(
    archive: ZipWriter,
    models: Mapping[str, Model],
    extra_files: Mapping[str, Any],
    keep_foreign: bool,
) -> None:
    """Add the records of some models. `torch.export.load` looks for the one named "model"."""
    if len({name.lower() for name in models}) < len(models):
        raise UnsupportedValueError("the names of two models differ only in case")
    numbers = {"weights": count(), "constants": count()}
    for name, (program, weights, constants, examples) in models.items():
        if not re.fullmatch(r"\w[\w .-]*", name):
            raise UnsupportedValueError(f"{brief(name)} cannot name the file of a model")
        for part, table in ("weights", weights), ("constants", constants):
            config = _write_part(archive, part, table, numbers[part], keep_foreign)
            archive.add(f"data/{part}/{name}_{part}_config.json", json.dumps(config).encode())
        archive.add(f"models/{name}.json", program)
        pickled = b"" if examples is None else _nested(examples, TorchPickler, keep_foreign)
        archive.add(f"data/sample_inputs/{name}.pt", pickled)
    for name, content in extra_files.items():
        if not isinstance(name, str) or not isinstance(content, str | bytes):
            raise UnsupportedValueError("an extra file needs a name, and text or bytes")
        archive.add(f"extra/{name}", content.encode() if isinstance(content, str) else content)
    archive.add(MARK, b"pt2")
    archive.add("archive_version", b"0")
    archive.add(".data/version", b"6\n")
    archive.add("byteorder", sys.byteorder.encode())


def _nested(value: Any, dialect: type[TorchPickler | LibtorchPickler], keep_foreign: bool) -> bytes:
    buffer = io.BytesIO()
    with ExitStack() as borrows:
        dialect(borrows, keep_foreign).dump(value).write_archive(buffer)
    return buffer.getvalue()


def _write_part(
    archive: ZipWriter,
    part: str,
    weights: Mapping[str, Weight],
    numbers: Iterator[int],
    keep_foreign: bool,
) -> Json:
    """Add a record for each storage, and return the config that says what lies where."""
    stem = "weight" if part == "weights" else "tensor"
    config: dict[str, Json] = {
        name: {"is_param": it.is_parameter, "use_pickle": True, "tensor_meta": None}
        for name, it in weights.items()
    }

    def add(prefix: str, size: int, chunk: Any) -> str:
        name = f"{prefix}_{next(numbers)}"
        archive.add_chunks(f"data/{part}/{name}", size, [chunk])
        return name

    # Torch views a record in one dtype only.
    arrays: dict[DType, dict[str, Any]] = defaultdict(dict)
    on_host: dict[int, Any] = {}
    for name, (value, *_, is_object) in weights.items():
        if is_torch_tensor(value) and as_record(value) is None:
            value = on_host.setdefault(id(value), to_numpy(value))  # so that ties hold
        if isinstance(value, np.ndarray) and dtype_of(value) in _DTYPE_NUMBERS:
            arrays[dtype_of(value)][name] = value
            continue
        data = _nested(value, LibtorchPickler if is_object else TorchPickler, keep_foreign)
        config[name]["path_name"] = add("custom_obj" if is_object else stem, len(data), data)
    for dtype, named in arrays.items():
        regions, views = pack(list(named.values()))
        records = [add(stem, region.nbytes, region.data()) for region in regions]
        for (name, array), view in zip(named.items(), views, strict=True):
            layout = {
                "dtype": _DTYPE_NUMBERS[dtype],
                "sizes": [{"as_int": size} for size in array.shape],
                "requires_grad": weights[name].requires_grad,
                "device": weights[name].device,
                "strides": [{"as_int": stride} for stride in view.strides],
                "storage_offset": {"as_int": view.offset},
                "layout": _STRIDED,
            }
            config[name].update(
                path_name=records[view.region], use_pickle=False, tensor_meta=layout
            )
    return {"config": config}
