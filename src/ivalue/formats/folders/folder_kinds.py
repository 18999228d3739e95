"""The kinds of folder that are known. Any other gives the checkpoints that are in it."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from ivalue.errors import FormatError, brief
from ivalue.formats.folders import hugging_face, unzipped
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.pt2.recognition import export_root
from ivalue.formats.ranks import names as ranks
from ivalue.formats.reading import SeveralValuesError, UnreadFormatError
from ivalue.formats.sharded import distributed_checkpoint


class Layout(NamedTuple):
    """One way in which files make up a value, be they in a folder or in an archive."""

    matches: Callable[[OpenedFolder], object]
    read: Callable[[OpenedFolder], Any]
    """Opens files through the folder, which so learns what is used, and sets its `why_not_used`."""


def read_export(folder: OpenedFolder, member: str | None = None) -> Any:
    from ivalue.formats.pt2 import reader

    return reader.read_export(folder, member)


def _is_package(folder: OpenedFolder) -> bool:
    return ".data" in folder.folders and "extern_modules" in folder.child(".data").entries


def _named_like(pattern: str, least: int) -> Callable[[OpenedFolder], list[str]]:
    def matching(folder: OpenedFolder) -> list[str]:
        names = [name for name in folder.entries if re.fullmatch(pattern, name)]
        return names if len(names) >= least else []

    return matching


def _refused(
    matches: Callable[[OpenedFolder], object],
    problem: str,
    error: type[FormatError] = UnreadFormatError,
) -> Layout:
    def refuse(folder: OpenedFolder) -> NoReturn:
        raise error(problem.format(brief(matches(folder))))

    return Layout(matches, refuse)


def _of_ranks(matches: Callable[[OpenedFolder], object], module: str, function: str) -> Layout:
    """Most folders need none of these readers, so each is imported when it is used."""

    def read(folder: OpenedFolder) -> Any:
        return getattr(import_module(f"ivalue.formats.ranks.{module}"), function)(folder)

    return Layout(matches, read)


_NOT_READ = ", which this library does not read"
_NOT_SPLIT = (
    "the folder holds the parts of a tensor-parallel or pipeline-parallel model, and does not "
    "record how its tensors were split; name one of {}"
)

LAYOUTS = (
    Layout(export_root, read_export),
    _refused(_is_package, "this is a torch.package of Python code" + _NOT_READ),
    Layout(unzipped.is_unzipped, unzipped.read_unzipped),
    _refused(unzipped.is_remnant, "the checkpoint is damaged: it has no 'data.pkl'", FormatError),
    Layout(distributed_checkpoint.is_distributed, distributed_checkpoint.read_distributed),
    _of_ranks(ranks.has_shard_files, "safetensors_shards", "read_shards"),
    Layout(hugging_face.has_weights, hugging_face.read_weights),
    _of_ranks(ranks.is_deepspeed_step, "deepspeed", "read_step"),
    _of_ranks(ranks.is_deepspeed_run, "deepspeed", "read_latest"),
    _refused(
        _named_like(r"consolidated\.\d+\.pth|(mp|tp)_rank_\d+[a-z_\d]*(?<!states)", 2),
        _NOT_SPLIT,
        SeveralValuesError,
    ),
    _of_ranks(ranks.rank_sets, "state_dicts", "read_state_dicts"),
)
"""The first that matches is taken."""
