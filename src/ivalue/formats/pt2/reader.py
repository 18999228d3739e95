"""Read an archive of `torch.export.save`, flat (to torch 2.7) or with a folder for each part."""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ivalue import limits
from ivalue.errors import FormatError, MissingFileError, brief, describe
from ivalue.formats.checkpoint import read_source
from ivalue.formats.data_files import file_sizes, storages_of
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.pt2.fields import DTYPES, Json, device_of, expect, member_of, well_formed
from ivalue.formats.pt2.recognition import FLAT_PROGRAM, MARK, export_root
from ivalue.formats.pt2.versions import schema_version, upgraded
from ivalue.formats.reading import Reading, UnreadFormatError
from ivalue.formats.storages import StoredData
from ivalue.storage.locating import locate
from ivalue.storage.source import Source
from ivalue.tensors.saved_info import with_info
from ivalue.tensors.tensor_record import MetaTensor
from ivalue.values.collector import collector_paused

_SETTINGS = (
    MARK,
    "archive_version",
    "version",
    "byteorder",
    ".data/version",
    ".data/serialization_id",
)
_LONGEST_SETTING = 64
_COMPILED = {"data/aotinductor/": "AOTInductor", "data/executorch/": "ExecuTorch"}


@dataclass
class SavedProgram:
    """One model of an archive."""

    name: str
    text: bytes = b""
    """Its JSON, as the archive holds it."""
    document: Json | None = None
    """That JSON in the newest schema. Without it, `fault` says why."""
    fault: FormatError | None = None
    schema: tuple[int, int] | None = None
    weights: dict[str, Any] = field(default_factory=dict)
    """The state dict."""
    constants: dict[str, Any] = field(default_factory=dict)
    """The other tensors and objects that the graph reads, non-persistent buffers among them."""
    example_inputs: Any = None
    extra_files: dict[str, bytes] = field(default_factory=dict)


@collector_paused()
def read_export(folder: OpenedFolder, member: str | None = None) -> Any:
    """Return the model of an archive, or the one called `member`, or else each by its name."""
    root, reading = export_root(folder), folder.reading
    assert root is not None
    if reading.read_exported is None:
        raise FormatError("expected a checkpoint, got a program from torch.export")
    reading.formats["torch.export"] = None
    archive = _Archive(root)
    names = archive.model_names()
    if member is not None and member not in names:
        raise MissingFileError(f"there is no model {brief(member)}, only {brief(names)}")
    if not names:
        raise FormatError("the archive is damaged: it has no model")
    wanted = names if member is None else [member]
    models = {name: reading.read_exported(archive.program(name), reading) for name in wanted}
    root.why_not_used = "no model of the archive refers to it"
    archive.account_for_the_rest(is_whole=member is None)
    return models if len(models) > 1 else models[wanted[0]]


class _Archive:
    def __init__(self, folder: OpenedFolder) -> None:
        self._folder, self._reading = folder, folder.reading
        self._sizes = dict(file_sizes(folder))
        self._is_flat = MARK not in self._sizes
        self._roots: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        if len({name.lower() for name in self._sizes}) < len(self._sizes):
            raise FormatError("two members differ only in case, so readers may disagree on them")
        short = [name for name in _SETTINGS if 0 < self._sizes.get(name, 0) <= _LONGEST_SETTING]
        self._settings = {name: self._bytes(name, "setting").decode("latin-1") for name in short}
        if (version := self._settings.get("archive_version", "0").strip()) != "0":
            raise UnreadFormatError(f"the archive has version {brief(version)}; 0 is the newest")

    def _note(self, name: str, kind: str, why_not_used: str = "") -> None:
        path = self._folder.prefix + name
        self._reading.account.add(path, kind, self._sizes[name], why_not_used)

    def _require(self, name: str) -> str:
        if name not in self._sizes:
            raise FormatError(f"the archive is damaged: it has no record {brief(name)}")
        return name

    def _bytes(self, name: str, kind: str) -> bytes:
        size = self._sizes[self._require(name)]
        limits.current().check("header_bytes", size, f"the record {brief(name)}")
        with self._folder.open(name) as source:
            data = source.read(0, source.size)
        self._note(name, kind)
        return data

    def _json(self, name: str) -> bytes:
        self._reading.nesting.parse(self._sizes[self._require(name)], f"the record {brief(name)}")
        return self._bytes(name, "json")

    def _checkpoint(self, name: str) -> Any:
        """Return the value of a nested file. An empty one stands for nothing."""
        if name not in self._values:
            self._values[name] = None
            if self._sizes[self._require(name)]:
                with self._folder.open(name) as source:
                    self._values[name] = _nested(source, self._reading)
            else:
                self._note(name, "empty")
        return self._values[name]

    def _first_of(self, *names: str) -> Any:
        """Return the value of the first of some nested files that is there."""
        return next((self._checkpoint(name) for name in names if name in self._sizes), None)

    @cached_property
    def _compiled(self) -> dict[str, str]:
        """The folder of each model that is there as compiled code, by the model's name."""
        return {
            model: f"{folder}{model}/"
            for name in self._sizes
            for folder in _COMPILED
            if name.startswith(folder) and (model := name[len(folder) :].partition("/")[0])
        }

    def model_names(self) -> list[str]:
        if self._is_flat:
            return ["model"]
        graphs = [name for name in self._sizes if name.startswith("models/")]
        named = [name[len("models/") : -len(".json")] for name in graphs if name.endswith(".json")]
        return list(dict.fromkeys([*named, *self._compiled]))

    @cached_property
    def _extra_files(self) -> dict[str, bytes]:
        prefix = "extra_files/" if self._is_flat else "extra/"
        names = [name for name in self._sizes if name.startswith(prefix)]
        return {name.removeprefix(prefix): self._bytes(name, "extra") for name in names}

    def program(self, name: str) -> SavedProgram:
        saved = SavedProgram(name, extra_files=dict(self._extra_files))
        record = FLAT_PROGRAM if self._is_flat else f"models/{name}.json"
        if record not in self._sizes:
            maker = _maker_of(self._compiled[name])
            saved.fault = UnreadFormatError(f"the model is code from {maker}, which is never run")
            saved.weights = self._compiled_weights(self._compiled[name] + "weights_config.json")
            return saved
        if self._is_flat:
            saved.weights, saved.constants = (
                _table(self._first_of(f"serialized_{part}.pt", f"serialized_{part}.json"))
                for part in ("state_dict", "constants")
            )
            saved.example_inputs = self._first_of("serialized_example_inputs.pt")
        else:
            saved.weights, saved.constants = (self._part(name, p) for p in ("weights", "constants"))
            saved.example_inputs = self._first_of(f"data/sample_inputs/{name}.pt")
        saved.text = self._json(record)
        try:
            with well_formed(f"the record {brief(record)}"):
                saved.schema = schema_version(document := json.loads(saved.text))
                document, embedded = upgraded(document)
                saved.constants |= {key: self._embedded(text) for key, text in embedded.items()}
                saved.document = document
        except FormatError as error:  # the weights are good without it
            saved.fault = error
        return saved

    def _embedded(self, text: str) -> Any:
        source = locate(base64.b64decode(text), None, urls=False)
        assert isinstance(source, Source)
        with self._reading.nesting.deeper(), self._reading.files.using(source):
            return _nested(source, self._reading)

    def _part(self, model: str, part: str) -> dict[str, Any]:
        """Return the weights or the constants of a model."""
        folder = f"data/{part}/"
        if (pickled := f"{folder}{model}.pt") in self._sizes:
            return _table(self._checkpoint(pickled))
        config = f"{folder}{model}_{part}_config.json"
        with well_formed(f"the record {brief(config)}"):
            entries = json.loads(self._json(config))["config"].items()
            records = {name: self._require(folder + it["path_name"]) for name, it in entries}
            # Torch unpickles an object whatever its entry says.
            raw = {
                name: it
                for name, it in entries
                if not it["use_pickle"] and "_obj_" not in it["path_name"]
            }
            self._read_storages([records[name] for name in raw])
            return {
                name: self._tensor(record, raw[name]) if name in raw else self._checkpoint(record)
                for name, record in records.items()
            }

    def _read_storages(self, names: list[str]) -> None:
        unread = [name for name in dict.fromkeys(names) if name not in self._roots]
        for name, root in zip(unread, storages_of(self._folder, unread), strict=True):
            self._roots[name] = root, {}
            self._note(name, "tensor data")

    def _tensor(self, record: str, entry: Json) -> Any:
        reading, layout = self._reading, entry["tensor_meta"]
        dtype, location = member_of(DTYPES, layout["dtype"], "dtype"), device_of(layout["device"])
        shape, strides = ([it["as_int"] for it in layout[key]] for key in ("sizes", "strides"))
        root, storages = self._roots[record]
        if not len(root) and 0 not in shape:  # the model was exported without its weights
            tensor: Any = MetaTensor(dtype, shape, strides)
            return tensor if reading.torch is None else tensor.to_torch()
        if not storages:
            byteorder = "big" if self._settings.get("byteorder") == "big" else "little"
            storages[None] = StoredData(root, dtype, str(location), reading, byteorder)
        offset = layout["storage_offset"]["as_int"] if len(root) else 0
        # Tied weights become one object, so that replacing one replaces the other.
        if (key := (dtype, offset, *shape, None, *strides)) not in storages:
            tensor = storages[None].tensor(reading, dtype, offset, shape, strides)
            info = reading.info_for(str(location), layout["requires_grad"] is True)
            storages[key] = with_info(tensor, info._replace(is_parameter=entry["is_param"] is True))
        return storages[key]

    def _compiled_weights(self, config: str) -> dict[str, Any]:
        """Return the weights that AOTInductor left outside its library, if it was asked to."""
        if config not in self._sizes:
            return {}
        weights = {}
        with well_formed(f"the record {brief(config)}"):
            for name, (record, shape, *_) in json.loads(self._json(config)).items():
                weights[name] = self._checkpoint(f"data/weights/{expect(record, str)}")
                if list(weights[name].shape) != shape:
                    del weights[name]
                    self._reading.account.notes.append(f"not read: {brief(name)}, part of {record}")
        return weights

    def account_for_the_rest(self, *, is_whole: bool) -> None:
        """Name compiled code. An audit also hears of the bytes that no model explains."""
        audit, account = self._reading.audit, self._reading.account
        if audit is not None:
            audit.note_refusal("torch.export.load has no safe mode")
        for name, size in self._sizes.items():
            if (path := self._folder.prefix + name) in account.parts:
                continue
            if maker := _maker_of(name):
                self._note(name, "code", f"it is from {maker}, whose code is never run")
                if audit is not None:
                    audit.model_code.append(f"{path} ({maker})")
            elif not is_whole:
                self._note(name, "other", "it is no part of the model that was asked for")
            elif audit is not None:
                audit.note_unexplained(f"in the member {path}", size)
                if name.startswith(("models/", "serialized_")):
                    audit.unread.append(f"{path}: torch may take it for a part of a program")


def _maker_of(name: str) -> str | None:
    """Return the compiler that a member or a folder is from, if any."""
    return next((maker for folder, maker in _COMPILED.items() if name.startswith(folder)), None)


def _nested(source: Source, reading: Reading) -> Any:
    """Read a checkpoint that is part of the archive, and so no format of the input."""
    formats, reading.formats = reading.formats, {}
    try:
        return read_source(source, reading)
    finally:
        reading.formats = formats


def _table(value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(type(name) is str for name in value):
        raise FormatError(f"expected tensors by their names, got {describe(value)}")
    return dict(value)
