"""The archives of 2019, in which `model.json` describes the modules and their tensors.

Each module is given the class that a later archive would declare for it, around its own methods,
so that it runs and saves like any other.
"""

from __future__ import annotations

import json
import textwrap
from functools import cache
from typing import Any

from ivalue import limits
from ivalue.errors import Error, FormatError, brief
from ivalue.formats.pickle.pickles import unpickle
from ivalue.formats.reading import Reading
from ivalue.formats.storages import StoredData
from ivalue.formats.zip.archive import Archive
from ivalue.script.archive_objects import Builder, check_source_size, read_sources
from ivalue.script.syntax import SourceFile
from ivalue.tensors.info import TensorInfo
from ivalue.tensors.saved_info import with_info
from ivalue.types.dtypes import DType
from ivalue.values.foreign import Foreign
from ivalue.values.tree.structure import Rebuilder
from ivalue.values.tree.walker import Visit, Walker, at_once

_QUALIFIER = "__torch__.model_json"
_DTYPES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT16": "float16",
    "BOOL": "bool",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "UINT8": "uint8",
}


def read_legacy(archive: Archive, reading: Reading) -> tuple[Builder, Any]:
    """Return the builder of an archive's objects, and its main module."""
    check_source_size(archive.size_of("model.json"), archive)
    try:
        description = json.loads(archive.read("model.json"))
        read = archive.storage_reader("tensors", reading)
        root_of = cache(lambda key: StoredData(read(key), None, "cpu", reading).root)
        tensors = [_tensor(entry, root_of, reading) for entry in description.get("tensors", ())]
        modules = _Modules(archive, tensors)
        modules.run(description["mainModule"])
        files = read_sources(archive, "libs/")
        files[_QUALIFIER] = SourceFile("model.json", "".join(modules.sources))
        builder = Builder(files, archive, reading)
        builder.code.constants += tensors
        made: list[Any] = []
        for number, (state, submodules) in enumerate(modules.states):
            if isinstance(state, dict):
                state |= {name: made[at] for name, at in submodules.items()}
            made.append(builder.build(builder.make(f"{_QUALIFIER}.Module{number}"), state))
    except Error:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise FormatError(f"model.json is damaged: {type(error).__name__}: {error}") from None
    return builder, made[-1]


def _tensor(entry: Any, root_of: Any, reading: Reading) -> Any:
    if entry.get("isQuantized"):
        raise FormatError("expected plain tensors in model.json, got a quantized one")
    shape, strides = ([int(n) for n in entry.get(key, ())] for key in ("dims", "strides"))
    dtype, offset = DType[_DTYPES[entry["dataType"]]], int(entry.get("offset", 0))
    stored = StoredData(root_of(entry["data"]["key"]), dtype, entry.get("device", "cpu"), reading)
    tensor = stored.tensor(reading, dtype, offset, shape, strides)
    return with_info(tensor, TensorInfo(requires_grad=bool(entry.get("requiresGrad"))))


class _WithTensors(Rebuilder):
    """Puts tensors and lists in place of the objects that the oldest pickles have for them."""

    def __init__(self, tensors: list[Any]) -> None:
        super().__init__()
        self._tensors = tensors

    def visit(self, node: Any) -> Visit[Any]:
        if not isinstance(node, Foreign):
            return super().visit(node)
        content = node.args[0] if node.args else node.state
        if node.name.endswith(".TensorID"):
            return at_once(self._tensors[content])
        return at_once(content if node.name.endswith(".IntList") else node)


def _name(entry: Any) -> str:
    name = entry["name"]
    if not isinstance(name, str) or not name.isprintable() or '"' in name:
        raise FormatError(f"expected the name of an attribute in model.json, got {brief(name)}")
    return name


class _Modules(Walker[int]):
    """Numbers the modules, children first, and writes a class and a state for each."""

    def __init__(self, archive: Archive, tensors: list[Any]) -> None:
        super().__init__()
        self._archive, self._tensors = archive, tensors
        self._source_bytes = 0
        self._values: Any = ()
        if "attributes.pkl" in archive:
            size = archive.size_of("attributes.pkl")
            limits.current().check_parsed(archive.stored_bytes, size, "attributes.pkl")
            data = archive.read("attributes.pkl")
            pickled, _ = unpickle(data, Reading(), tensors.__getitem__)
            self._values = _WithTensors(tensors).run(pickled)
        self.sources: list[str] = []
        self.states: list[tuple[Any, dict[str, int]]] = []

    def visit(self, node: Any) -> Visit[int]:
        submodules = {}
        for child in node.get("submodules", ()):
            submodules[_name(child)] = yield _name(child), child
        types, state = {"training": "bool"}, {"training": True}
        for entry in node.get("parameters", ()):
            types[_name(entry)] = "Tensor"
            state[_name(entry)] = self._tensors[int(entry.get("tensorId", 0))]
        parameters = [_name(p) for p in node.get("parameters", ()) if not p.get("isBuffer")]
        for entry in node.get("attributes", ()):
            types[_name(entry)] = " ".join(entry["type"].split())
            if (at := int(entry.get("id", 0))) >= 0:
                state[_name(entry)] = self._values[at]
        buffers = [name for name in types if types[name] == "Tensor"]
        buffers = sorted(set(buffers) - set(parameters), key=list(types).index)
        types |= {name: f"{_QUALIFIER}.Module{at}" for name, at in submodules.items()}
        lines = [f"__parameters__ = {_listed(parameters)}", f"__buffers__ = {_listed(buffers)}"]
        lines += (f'__annotations__["{name}"] = {declared}' for name, declared in types.items())
        body = "\n".join([*lines, ""]).encode().decode("latin-1") + self._methods(node)
        self.sources.append(
            f"class Module{len(self.states)}(Module):\n{textwrap.indent(body, '  ')}"
        )
        saved = node.get("getStateAttributeId")
        self.states.append((state if saved is None else self._values[int(saved)], submodules))
        return len(self.states) - 1

    def _methods(self, node: Any) -> str:
        key = node.get("torchscriptArena", {}).get("key")
        if key is None:
            return ""
        self._source_bytes += self._archive.size_of(key)
        check_source_size(self._source_bytes, self._archive)
        text = self._archive.read(key).decode("latin-1")
        return "".join(("\n" + text).partition("\ndef ")[1:]).strip("\n") + "\n"


def _listed(names: list[str]) -> str:
    return "[" + "".join(f'"{name}", ' for name in names) + "]"
