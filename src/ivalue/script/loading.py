"""Read a TorchScript archive into a `ScriptModule`. No method is lowered until it is needed."""

from __future__ import annotations

from ivalue.errors import FormatError, describe
from ivalue.formats.reading import Access, Reading
from ivalue.formats.zip.archive import Archive
from ivalue.runtime.module import ScriptModule
from ivalue.script.archive_objects import Builder, read_sources

EXTRA_FOLDER = "extra/"


def load_module(archive: Archive, reading: Reading, *, run_code: bool = True) -> ScriptModule:
    """Return the module in an archive. The only code that may run is that of `__setstate__`."""
    if "model.json" in archive:
        from ivalue.script.model_json import read_legacy  # few archives are that old

        builder, module = read_legacy(archive, reading)
    else:
        builder = Builder(read_sources(archive, "code/"), archive, reading)
        constants = archive.unpickle("constants", reading, builder.resolve)
        if not isinstance(constants, tuple):
            raise FormatError(f"expected a tuple in constants.pkl, got {describe(constants)}")
        builder.code.constants += constants
        module = archive.unpickle("data", reading, builder.resolve)
    if not isinstance(module, ScriptModule):
        raise FormatError(f"expected a module in data.pkl, got {describe(module)}")
    for name in archive.names:
        if name.startswith(EXTRA_FOLDER):
            module._extra_files[name.removeprefix(EXTRA_FOLDER)] = archive.read(name)
    has_data = reading.access is not Access.SKIPPED
    builder.finish(module, run_code=run_code and has_data)
    return module
