"""`convert`: write any input again as safetensors or as a clean torch file, whole or in shards."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any, BinaryIO

from ivalue.api.conversion.draft import Draft
from ivalue.api.conversion.exported_programs import upgrade_program
from ivalue.api.conversion.left_out import LeftOut, Omission, omissions_json
from ivalue.api.conversion.renaming import Renames, rules
from ivalue.api.input_facts import Progress, no_progress
from ivalue.api.name_patterns import listed
from ivalue.api.opening import unread_value
from ivalue.api.output import Format, Output, refuse_existing
from ivalue.api.saving import choose_format
from ivalue.api.shards import earlier_shards, shard_bytes
from ivalue.errors import UnsupportedValueError, UsageError
from ivalue.formats.account import Account
from ivalue.formats.array_bytes import CastOverflowError
from ivalue.formats.file_kinds import CHECKPOINT_KINDS
from ivalue.formats.reading import Access, Reading
from ivalue.storage.replacement import AnyPath
from ivalue.storage.source import Readable
from ivalue.tensors.casting import cast_target
from ivalue.values.collector import collector_paused

_LAYOUT_METADATA = ("DCP_SHARDING_INFO", "DCP_VERSION")  # says which tensors one shard holds


def convert(
    src: Readable,
    dst: AnyPath | BinaryIO,
    *,
    format: Format | None = None,
    member: str | None = None,
    select: str | Iterable[str] = (),
    drop: str | Iterable[str] = (),
    strip_prefix: str | Iterable[str] = (),
    rename: Renames = (),
    dtype: object = None,
    tied_once: bool = False,
    max_shard_size: int | str | None = None,
    salvage: bool = False,
    left_out_json: bool = False,
    force: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
) -> LeftOut:
    """Write whatever `load` takes as tensors and plain data, and return what was left out.

    The steps come in the order of the arguments. `select` and `drop` take dotted names with the
    wildcards of a shell, and `rename` maps regular expressions to their replacements. A pattern
    that matches nothing is an error, and so are two tensors with one name. `dtype` casts floats,
    but for the scales and packed bits of a quantization. With `salvage`, the tensors that are
    whole in a cut-off or damaged file are written, and the others are left out.

    A file that exists is replaced only with `force`, never with `salvage`, and only once all new
    files are complete.
    """
    path = os.fsdecode(dst) if isinstance(dst, str | os.PathLike) else None
    if format is None and path is not None and path.lower().endswith(".pt2"):
        changes = select, drop, strip_prefix, rename, dtype, tied_once, max_shard_size, salvage
        if any(changes) or left_out_json:
            raise UsageError("a .pt2 program is written whole, since its graph needs each weight")
        _check_destination(path, force)
        account = upgrade_program(src, path, force, member=member, storage_options=storage_options)
        left_out = LeftOut(_unused(account), account.notes)
        left_out.files = {path: os.path.getsize(path)}
        return left_out
    format = choose_format(dst, format)
    floats = None if dtype is None else cast_target(dtype)
    largest = None if max_shard_size is None else shard_bytes(max_shard_size)
    selected, dropped = listed("select", select), listed("drop", drop)
    renames = rules(listed("strip_prefix", strip_prefix), rename)
    is_flat = format == "safetensors" or largest is not None
    if path is not None:
        if salvage:
            _refuse_to_replace([path, *earlier_shards(path)] if largest else [path])
        _check_destination(path, force)
    reading = Reading(Access.SKIPPED)
    reading.salvages, reading.checks_all = salvage, True
    with closing(reading.files):
        with collector_paused():
            draft = Draft(unread_value(src, reading, member, storage_options), selected)
            if reading.account.part_of_ranks is not None:
                raise UnsupportedValueError(reading.account.part_of_ranks)
            unmatched = draft.filter(dropped, keeps=False).patterns.unmatched
            if salvage:
                draft.salvage()
            if is_flat:
                draft.flatten(to_safetensors=format == "safetensors")
            draft.rename(renames)
            draft.filter(unmatched, keeps=False).require_matches()  # these may mean the new names
            aliases = draft.finish_flat(tied_once=tied_once) if is_flat else {}
            cast = draft.prepare(floats, is_flat=is_flat)
        metadata, lost_metadata = _split_metadata(reading.metadata, format)
        left_out = LeftOut(
            [*draft.omissions(), *lost_metadata, *_unused(reading.account)],
            [*reading.account.notes, *draft.notes],
        )
        with Output(dst, format, cast=cast, adapt=True) as output:
            # safetensors' own `save_model` records tied names in this way.
            with collector_paused():
                output.add(draft.value, metadata and aliases | metadata, largest)
            if left_out_json:
                output.add_beside(".left-out.json", omissions_json(left_out))
            try:
                with progress(output.nbytes) as advance:
                    # Windows cannot replace an input that is open.
                    output.write(advance, replace=force, when_written=reading.files.close)
            except CastOverflowError as error:
                raise error.at(*(draft.overflowing(cast) if cast else ())) from None
    if path is not None:
        left_out.files = {file: os.path.getsize(file) for file in output.paths}
        left_out.notes += [
            f"kept {old}, which is no part of the new output"
            for old in earlier_shards(path)
            if old not in output.paths
        ]
    return left_out


def _check_destination(path: str, force: bool) -> None:
    """Refuse before the input is read, which may take long."""
    if os.path.isdir(path) or not os.path.basename(path):
        raise UsageError(f"{path} is a folder; name the file to write")
    if not force:
        refuse_existing([path])


def _refuse_to_replace(paths: Iterable[str]) -> None:
    """A damaged file is all there is of the rest, and it may come by a folder, a URL or a pipe."""
    for path in filter(os.path.isfile, paths):
        raise UsageError(f"{path} exists, and salvaging replaces no file; take another name")


def _unused(account: Account) -> list[Omission]:
    """Name the files and members that were not read. A checkpoint among them may hold tensors."""
    return [
        Omission((part.name,), part.reason, None, has_tensors=part.kind in CHECKPOINT_KINDS)
        for part in account.unused
    ]


def _split_metadata(
    metadata: Mapping[str, str], format: Format
) -> tuple[dict[str, Any] | None, list[Omission]]:
    """Return the metadata of the output, and what of the input's it lacks."""
    rest = {key: text for key, text in metadata.items() if key != "format"}
    if format != "safetensors":
        return None, [Omission(("__metadata__",), "only safetensors has it", rest)] * bool(rest)
    lost = [
        Omission(("__metadata__", key), "it describes the input's shards", rest.pop(key))
        for key in _LAYOUT_METADATA
        if key in rest
    ]
    return {**rest, "format": "pt"}, lost
