"""Read an archive's sources, and make the objects that its pickles name."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ivalue import limits
from ivalue.errors import FormatError, LimitError, brief
from ivalue.formats.reading import Maker, Reading
from ivalue.formats.zip.archive import Archive
from ivalue.runtime import weights
from ivalue.runtime.module import ScriptModule, ScriptObject, new_object
from ivalue.runtime.restoring import SAVED_STATE, BoundedRunner, Checker, restore
from ivalue.script.code import Code
from ivalue.script.declarations import SourceClass
from ivalue.script.syntax import SourceFile
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.tensors.devices import CPU, Device
from ivalue.tensors.info import tensor_info
from ivalue.types.model import CUSTOM_CLASSES
from ivalue.values.objects import EnumValue, make_named_tuple
from ivalue.values.tree.walker import ATOMS

DEBUG_SUFFIX = ".debug_pkl"


def read_sources(archive: Archive, folder: str) -> dict[str, SourceFile]:
    """Return the source files in a folder, by the qualifier of what they define."""
    names = [name for name in archive.names if name.startswith(folder) and name.endswith(".py")]
    check_source_size(sum(map(archive.size_of, names)), archive)
    debug_names = [name + DEBUG_SUFFIX for name in names if name + DEBUG_SUFFIX in archive]
    try:
        check_source_size(sum(map(archive.size_of, debug_names)), archive)
    except LimitError:
        debug_names = []  # errors then show the archive's own lines
    records = archive.read_all([*names, *debug_names])
    return {
        name[len(folder) : -3].replace("/", "."): SourceFile(
            name, records[name].decode("latin-1"), records.get(name + DEBUG_SUFFIX, b"")
        )
        for name in names
    }


def check_source_size(size: int, archive: Archive) -> None:
    """Raise LimitError unless an archive may hold `size` bytes of source."""
    bounds = limits.current()
    bounds.check("source_bytes", size, "the source in the archive")
    bounds.check_parsed(archive.stored_bytes, size, "the source")


class Builder:
    """Makes the objects and enum members that the pickles of one archive name."""

    def __init__(self, files: dict[str, SourceFile], archive: Archive, reading: Reading) -> None:
        tensors: Any = reading.tensors
        device = CPU if reading.device is None else Device(reading.device)
        self.code = Code(files, archive.version, tensors, archive.stored_bytes, device)
        self._checker = Checker()
        self._unbuilt: dict[int, ScriptObject] = {}
        self._unrestored: list[ScriptObject] = []

    def resolve(self, name: str) -> Maker | None:
        if name.startswith(CUSTOM_CLASSES):
            import_module("ivalue.kernels.support.packed")  # registers torch's own classes
            return None
        definition = self.code.find_class(name)
        if definition is None:
            raise FormatError(f"the archive has no source for its class {brief(name)}")
        if definition.base == "Enum":
            by_value = {member.value: member for member in definition.members.values()}
            return Maker(lambda value: _enum_member(definition, by_value, value))
        if definition.base == "NamedTuple":
            return Maker(lambda *items: make_named_tuple(name, definition.attributes, items))
        if definition.base not in (None, "Module"):
            raise FormatError(f"expected a class that has instances, got the interface {name}")
        return Maker(lambda: self.make(name), self.build)

    def make(self, name: str) -> ScriptObject:
        made = new_object(self.code, name)
        self._unbuilt[id(made)] = made
        return made

    def build(self, target: ScriptObject, state: Any) -> ScriptObject:
        del self._unbuilt[id(target)]
        if "__setstate__" in target._definition.methods:
            vars(target)[SAVED_STATE] = state
            self._unrestored.append(target)
        else:
            self._checker.fill(target, state)
        return target

    def finish(self, module: ScriptModule, *, run_code: bool) -> None:
        for target in self._unbuilt.values():
            raise FormatError(f"the archive holds no state for {target!r}")
        roots = [module, self.code.constants]
        found = weights.contents(roots)
        # A `map_location` decides for each storage, so only the weights show where they went.
        placed = (t.device for t in found if is_torch_tensor(t) and not t.is_cpu)
        self.code.device = Device(next(placed, self.code.device))
        marked = [t for t in found if is_tensor(t) and tensor_info(t).requires_grad]
        for tensor in filter(is_torch_tensor, marked):
            tensor.requires_grad_(False)
        if run_code and self._unrestored:
            runner = BoundedRunner(self.code)
            for target in self._unrestored:
                restore(target, runner.run)
            found = weights.contents(roots)
        trainable = set(map(id, marked))
        for member in module._own_tree().adopt(found):
            names = frozenset(name for name, held in vars(member).items() if id(held) in trainable)
            object.__setattr__(member, "_trainable", names)
        weights.freeze(found)


def _enum_member(enum: SourceClass, by_value: dict[Any, EnumValue], value: Any) -> EnumValue:
    if type(value) not in ATOMS or value not in by_value:
        raise FormatError(f"the enum {enum.name} has no member of value {brief(value)}")
    return by_value[value]
