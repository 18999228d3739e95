"""The folders of DeepSpeed: find the step and its files, and give the model's whole state."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np

from ivalue.errors import FormatError, brief, some_of
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.ranks import zero
from ivalue.formats.ranks.files import (
    RankFiles,
    add_rank,
    expect,
    in_rank_order,
    require_one_step,
)
from ivalue.formats.ranks.names import LATEST, ZERO_FILE
from ivalue.formats.reading import Access, UnreadFormatError
from ivalue.formats.unread import ViewRef
from ivalue.tensors.joining import ConcatenatedRef
from ivalue.tensors.refs import ConvertedRef, TensorRef
from ivalue.types.dtypes import DType
from ivalue.values.foreign import Foreign

State = dict[Any, Any]

_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_NOT_JOINED = {
    r"(layer_\d+_)?expert_\d+_.*|expp_rank_\d+_.*": "a mixture of experts",
    r"layer_\d+(-.*)?-model_states\.pt": "a pipeline-parallel model",
    r"(.*_)?mp_rank_0*[1-9]\d*_(model|optim)_states\.pt": "a tensor-parallel model",
}
_SAMPLES, _SAMPLE_SIZE = 3, 64


def read_latest(folder: OpenedFolder) -> Any:
    """Read the step that the file `latest` names."""
    with folder.open(LATEST) as source:
        tag = source.peek(0, 4096).decode(errors="replace").strip()
    if tag not in folder.folders:
        raise FormatError(
            f"{LATEST} names the step {brief(tag)}, which is missing; "
            f"the folder has {brief(folder.folders)}"
        )
    folder.why_not_used = f"{LATEST} names {tag[:200]}"
    return read_step(folder.child(tag))


def read_step(folder: OpenedFolder) -> Any:
    for pattern, what in _NOT_JOINED.items():
        if names := [name for name in folder.files if re.fullmatch(pattern, name)]:
            raise _not_joined(what, f"it has {brief(names)}")
    listed: dict[str, dict[int, str]] = {"model": {}, "optim": {}}
    for match in filter(None, map(ZERO_FILE.fullmatch, folder.files)):
        add_rank(listed[match["kind"]], match["rank"], match[0])
    folder.why_not_used = "it is no part of the DeepSpeed checkpoint"
    if "offloaded_tensors" in folder.folders:
        raise UnreadFormatError(
            "this DeepSpeed checkpoint has its weights in the swap files of NVMe offloading, "
            "offloaded_tensors, which do not record the names in them"
        )
    if not any(listed.values()):  # without ZeRO, one file has it all
        saved = folder.read(_WHOLE_MODEL)
        if isinstance(saved, dict) and saved.get("param_shapes"):
            folder.reading.account.notes.append(
                "the *_optim_states.pt of the ranks, which have the float32 weights, are missing; "
                f"this is {_WHOLE_MODEL} as it was saved"
            )
        return saved
    if not listed["optim"]:
        raise FormatError(
            "the weights are in the *_optim_states.pt of each rank, which are missing"
        )
    files = RankFiles(folder)
    optimizers, old_shapes = _optimizer_states(files, listed["optim"])
    is_stage_3 = _stage(optimizers[0]) == 3
    if is_stage_3:
        names = in_rank_order(listed["model"], len(optimizers), "file *_model_states.pt")
    elif _WHOLE_MODEL in folder.files:
        names = [_WHOLE_MODEL]
    else:
        raise FormatError(f"{_WHOLE_MODEL}, which has the names and shapes, is missing")
    models = [expect(files.read(name)[0], dict, f"a dict in {name}") for name in names]
    _require_data_parallel(models[0], optimizers[0])
    require_one_step("global_steps", dict(enumerate(each.get("global_steps") for each in models)))
    require_one_step("the optimizer's step", dict(enumerate(map(_step_of, optimizers))))
    models[0].setdefault("param_shapes", old_shapes)
    return files.finish(_state(files, models, optimizers, is_stage_3), "deepspeed")


def _not_joined(what: str, evidence: str) -> UnreadFormatError:
    return UnreadFormatError(
        f"this DeepSpeed checkpoint is of {what}, whose parts are not joined: {evidence}; "
        "it does not record how all of its tensors were split"
    )


def _optimizer_states(files: RankFiles, names: dict[int, str]) -> tuple[list[State], Any]:
    """Return the state of each rank, and the shapes, which these files had before DeepSpeed 0.6."""

    def read(name: str) -> tuple[State, Any]:
        saved = expect(files.read(name)[0], dict, f"a dict in {name}")
        state = expect(saved.get("optimizer_state_dict"), dict, f"a ZeRO state in {name}")
        return state, saved.get("param_shapes")

    first, shapes = read(names[min(names)])
    if "local_sub_partitions_of_fp32_groups" in first:
        raise _too_old("its stage 1 has sub-partitions")
    ordered = in_rank_order(names, world := _world(first), "file *_optim_states.pt")
    states = [first, *(read(name)[0] for name in ordered[1:])]
    for rank, state in enumerate(states):
        if (_world(state), _stage(state)) != (world, _stage(first)):
            raise FormatError(f"rank {rank} is from another run: its stage or world size differs")
    return states, shapes


def _too_old(evidence: str) -> UnreadFormatError:
    return UnreadFormatError(
        "this checkpoint does not record where each parameter lies in its partitions, as those of "
        f"DeepSpeed before 0.4.5 do not: {evidence}"
    )


def _world(state: State) -> int:
    counts = state.get("partition_count")
    counts = counts if isinstance(counts, list) and counts else [counts]
    return int(max(expect(each, int, "the number of partitions") for each in counts))


def _stage(state: State) -> int:
    stage = state.get("zero_stage", 1)  # the bfloat16 optimizer records none
    if isinstance(stage, Foreign) and stage.args:
        stage = stage.args[0]
    if type(stage) is not int or stage not in (1, 2, 3):
        raise FormatError(f"expected ZeRO stage 1, 2 or 3, got {brief(stage)}")
    return stage


def _require_data_parallel(model: State, optimizer: State) -> None:
    if type(size := model.get("mp_world_size")) is int and size > 1:
        raise _not_joined("a tensor-parallel model", f"mp_world_size is {brief(size)}")
    if optimizer.get("ds_zero_partition_groups") is not None or model.get("ds_autoep_layers"):
        raise _not_joined("a mixture of experts", "its groups have partitions of their own")


def _step_of(optimizer: State) -> Any:
    """Return what the wrapped optimizer counts: Adam in each state, FusedAdam in each group."""
    inner = optimizer.get("base_optimizer_state", optimizer.get("optimizer_state_dict"))
    tables = inner.get("state") if isinstance(inner, dict) else None
    groups = inner.get("param_groups") if isinstance(inner, dict) else inner
    found = [*(tables.values() if isinstance(tables, dict) else ())][:1]
    found += groups[:1] if isinstance(groups, list) else ()
    steps = (each["step"] for each in found if isinstance(each, dict) and "step" in each)
    return next(steps, optimizer.get("base_optimizer_state_step"))


def _groups(model: State, optimizers: list[State], is_3: bool) -> list[zero.Shapes]:
    """Return the names and shapes in each group of parameters, in the order of the partitions."""
    if (saved := model["param_shapes"]) is None:
        raise _too_old("it has no param_shapes")
    if not isinstance(saved, dict):
        return list(map(zero.shapes_from, expect(saved, list, "a list of param_shapes")))
    # One table for all groups. It first had the order of the model, which says nothing of theirs.
    version = expect(model.get("ds_version", ""), str, "a version")
    if tuple(map(int, re.findall(r"\d{1,9}", version[:30])[:3])) < (0, 4, 5):
        raise _too_old(f"its ds_version is {brief(version)}")
    shapes = zero.shapes_from(saved)
    return [shapes] if is_3 else zero.in_groups(shapes, optimizers)


def _state(files: RankFiles, models: list[State], optimizers: list[State], is_3: bool) -> State:
    # Joined tensors are never mapped, so a caller who asks for that has them all read.
    model, checks = models[0], files.reading.checks_all or files.reading.access is Access.MAPPED
    module = expect(model.get("module"), dict, "the state of the module")
    groups = _groups(model, optimizers, is_3)
    whole: State
    if is_3:
        shapes = {name: shape for group in groups for name, shape in group.items()}
        by_rank = [zero.Partitions(each.get("fp32_flat_groups")) for each in optimizers]
        whole = zero.frozen_of_stage_3(models) | zero.parameters_of_stage_3(shapes, by_rank, checks)
    else:
        trained = zero.parameters_of_stage_2(groups, optimizers, checks)
        whole = expect(model.get("frozen_param_fragments") or {}, dict, "a dict") | trained
    for tensor in (*whole.values(), *module.values()):
        files.claim(tensor.nbytes if isinstance(tensor, TensorRef) else 0)
    if not is_3:
        _require_matching_copies(files, trained, module, optimizers)
    whole = _aliases(model, module, whole) | whole
    for name in expect(model.get("buffer_names") or [], list, "a list of buffer_names"):
        if isinstance(buffer := module.get(expect(name, str, "a name")), TensorRef):
            whole[name] = _widened(buffer)
            for other in models[1:]:
                replica = expect(other.get("module"), dict, "the state of the module").get(name)
                if not (isinstance(replica, TensorRef) and files.are_equal(buffer, replica)):
                    files.unequal.append(name)
                    break
    placeholders = _placeholders(module, whole) if is_3 else {}
    if placeholders:
        names = some_of(list(map(brief, placeholders)), 8)
        files.reading.account.notes.append(f"the checkpoint has no data for {names}")
    return {name: value for name, value in (module | whole).items() if name not in placeholders}


def _placeholders(module: State, whole: State) -> State:
    """Return the parameters of stage 3 that are in no partition, and only hold their place.

    They are empty, but old versions of DeepSpeed gave them one element.
    """
    refs = {name: each for name, each in module.items() if isinstance(each, TensorRef)}
    is_old = any(refs[name].shape == (1,) != whole[name].shape for name in refs.keys() & whole)
    shape = (1,) if is_old else (0,)
    return {name: ref for name, ref in refs.items() if name not in whole and ref.shape == shape}


def _widened(buffer: TensorRef) -> TensorRef:
    """DeepSpeed narrows the buffers along with the parameters."""
    if buffer.dtype not in (DType.float16, DType.bfloat16):
        return buffer
    return ConvertedRef(buffer, DType.float32, lambda array: np.asarray(array, np.float32))


def _aliases(model: State, module: State, whole: State) -> State:
    """Return the other names of parameters: those recorded, and those that share their storage.

    DeepSpeed records none for a module that is used under two names.
    """
    keys = {name: each.view_key for name, each in module.items() if isinstance(each, ViewRef)}
    owners = Counter(keys[name] for name in whole if name in keys)
    owned = {keys[name]: whole[name] for name in whole if owners.get(keys.get(name)) == 1}
    aliases = {name: owned[key] for name, key in keys.items() if key in owned}
    shared = model.get("shared_params") or {}
    for pair in shared.items() if isinstance(shared, dict) else expect(shared, list, "a list"):
        if len(expect(pair, list | tuple, "a pair of names")) != 2:
            raise FormatError(f"expected a pair of names, got {brief(pair)}")
        alias, source = (expect(name, str, "a name") for name in pair)
        if source in whole:
            aliases[alias] = whole[source]
    return aliases


def _require_matching_copies(
    files: RankFiles, trained: dict[str, ConcatenatedRef], module: State, optimizers: list[State]
) -> None:
    """Compare a few numbers of each rank with their rounded copies in the module.

    That tells a file of another step or run even if the optimizer counts no steps, as SGD.
    """
    rank_of = {
        id(flat.storage): rank
        for rank, state in enumerate(optimizers)
        for flat in state[zero.PARTITIONS]
    }
    matches: dict[int, list[bool]] = {}
    for name, parameter in trained.items():
        copy, start = module.get(name), 0
        if not isinstance(copy, ViewRef) or copy.shape != parameter.shape or not copy.is_row_major:
            continue
        for piece in parameter.pieces():
            found = matches.setdefault(rank_of[id(piece.storage)], [])
            if len(found) < _SAMPLES and copy.dtype.category == piece.dtype.category == "float":
                size = min(piece.size, _SAMPLE_SIZE)
                rounded = copy.flattened().read_box((range(start, start + size),))
                found.append(_rounds_to(piece.read_box((range(size),)), rounded))
            start += piece.size
    stale = [rank for rank, found in sorted(matches.items()) if found.count(False) > len(found) / 2]
    if stale and any(all(found) for found in matches.values() if found):
        raise FormatError(
            f"the ranks are from different steps or runs: the weights of rank {stale[0]} "
            f"are not those in {_WHOLE_MODEL}"
        )
    if stale:
        files.reading.account.notes.append(
            f"the weights of the ranks, which are taken, are not those in {_WHOLE_MODEL}; "
            "it may be from another step"
        )


def _rounds_to(exact: Any, rounded: Any) -> bool:
    with np.errstate(all="ignore"):
        cast = exact.astype(np.float32).astype(rounded.dtype).astype(np.float32)
    return bool(np.array_equal(cast, rounded.astype(np.float32), equal_nan=True))
