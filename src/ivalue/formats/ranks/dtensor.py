"""Join the DTensors that the ranks saved under one name."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from ivalue.errors import FormatError, brief
from ivalue.formats.ranks.files import RankFiles, expect, fields, shape_from
from ivalue.formats.ranks.placements import Runs, Split, indices_at, interpretations
from ivalue.formats.reading import UnreadFormatError
from ivalue.formats.unread import ViewRef
from ivalue.tensors.bridge import Array
from ivalue.tensors.joining import Chunk
from ivalue.tensors.refs import Box, TensorRef
from ivalue.values.foreign import Foreign

Point = tuple[int, ...]

_REDUCTIONS: dict[str, Any] = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
_COST_OF_A_CHUNK = 16 << 10  # in bytes of the allowed expansion, which so bounds their number


class Spec(NamedTuple):
    """What all ranks must say alike of one DTensor."""

    shape: tuple[int, ...]
    mesh: tuple[int, ...]
    splits: tuple[tuple[Split, ...], ...]
    """For each dimension of the tensor."""
    reductions: tuple[tuple[int, str], ...]
    """Each dimension of the mesh along which the ranks hold terms, with the operation."""


class Local(NamedTuple):
    """What one rank has of a DTensor. `point` is None if the rank is outside the mesh."""

    spec: Spec
    point: Point | None
    data: ViewRef


def local_of(tensor: Foreign) -> Local:
    own = fields(tensor, "a DTensor")
    spec = fields(own.get("_spec"), "the spec of a DTensor")
    mesh = fields(spec.get("mesh"), "a DeviceMesh")
    sizes, point = _mesh_shape(mesh), mesh.get("_coordinate_on_dim")
    if point is not None:
        point = shape_from(point, "a coordinate")
        if len(point) != len(sizes) or any(map(int.__ge__, point, sizes)):
            raise FormatError(f"the coordinate {list(point)} is outside the mesh {list(sizes)}")
    meta = expect(spec.get("tensor_meta"), Foreign, "the shape of a DTensor").args
    shape = shape_from(meta[0] if meta else None)
    data = expect(own.get("_local_tensor"), ViewRef, "a dense tensor in the DTensor")
    return Local(Spec(shape, sizes, *_placements(spec, len(shape), sizes)), point, data)


def _mesh_shape(mesh: Mapping[Any, Any]) -> tuple[int, ...]:
    if "_layout" not in mesh:  # before torch 2.10, a tensor of the ranks
        sizes = expect(mesh.get("mesh", mesh.get("_mesh")), TensorRef, "a mesh of ranks").shape
    else:
        layout = fields(mesh["_layout"], "the layout of a mesh")
        if "axes" in layout:
            axes = expect(layout["axes"], list | tuple, "the axes of a mesh")
            nested = [fields(axis, "an axis of a mesh").get("shape") for axis in axes[:65]]
        else:
            nested = layout.get("shape")  # type: ignore[assignment]
        nested = nested if isinstance(nested, list | tuple) else [nested]
        sizes = [
            math.prod(shape_from(each if isinstance(each, list | tuple) else [each]))
            for each in nested[:65]
        ]
    return shape_from(sizes, "the shape of a mesh")


def _placements(spec: Mapping[Any, Any], ndim: int, mesh: tuple[int, ...]) -> tuple[Any, Any]:
    placements = expect(spec.get("placements"), list | tuple, "a list of placements")
    if len(placements) != len(mesh) or 0 in mesh:
        raise FormatError(f"{len(placements)} placements do not fit the mesh {list(mesh)}")
    splits, reductions = [list[Split]() for _ in range(ndim)], list[tuple[int, str]]()
    for mesh_dim, placement in enumerate(placements):
        state, kind = fields(placement, "a placement"), placement.name.rpartition(".")[2]
        operation = state.get("reduce_op")
        if kind in ("Shard", "_StridedShard"):
            dim = state.get("dim")
            factor = state.get("split_factor", state.get("_split_factor", 1))
            if not (type(dim) is type(factor) is int and -ndim <= dim < ndim and factor > 0):
                raise FormatError(f"{ndim} dimensions cannot be sharded as {brief(dict(state))}")
            splits[dim].append(Split(mesh_dim, mesh[mesh_dim], factor))
        elif kind == "Partial" and type(operation) is str and operation in _REDUCTIONS:
            reductions.append((mesh_dim, operation))
        elif kind != "Replicate":
            raise UnreadFormatError(f"the placement {brief(placement.name)} is not joined")
    if len({operation for _, operation in reductions}) > 1:
        raise UnreadFormatError("partial placements with different reductions are not joined")
    for entry in expect(spec.get("shard_order") or (), list | tuple, "an order of shards"):
        dim, order = (*expect(entry, Foreign, "an order of shards").args, None, None)[:2]
        own = splits[dim] if type(dim) is int and -ndim <= dim < ndim else []
        if sorted(order := shape_from(order, "an order")) != sorted(s.mesh_dim for s in own):
            raise FormatError(f"the order of shards {list(order)} does not fit the placements")
        own.sort(key=lambda split: order.index(split.mesh_dim))
    return tuple(map(tuple, splits)), tuple(reductions)


def chunks_of(locals_: dict[int, Local], files: RankFiles, name: str) -> list[Chunk]:
    """Return the chunks of the whole tensor, given what each rank has."""
    first, spec = next((rank, local.spec) for rank, local in locals_.items())
    sharding = {split.mesh_dim for splits in spec.splits for split in splits}
    reducing = {mesh_dim for mesh_dim, _ in spec.reductions}
    # For each shard, its terms. Of replicas, the lowest rank's is kept.
    shards: dict[Point, dict[Point, ViewRef]] = {}
    seen = set()
    for rank, local in locals_.items():
        if local.spec != spec:
            raise FormatError(f"ranks {first} and {rank} disagree on the shape or the placements")
        if local.point is not None:
            seen.add(local.point)
            terms = shards.setdefault(_along(local.point, sharding), {})
            kept = terms.setdefault(_along(local.point, reducing), local.data)
            if kept is not local.data and not files.are_equal(kept, local.data):
                files.unequal.append(name)
    if len(seen) < math.prod(spec.mesh):
        points = product(*(range(min(size, len(seen) + 1)) for size in spec.mesh))
        absent = next(point for point in points if point not in seen)
        raise FormatError(
            f"there is a gap: no rank holds the shard at {list(absent)} of the mesh "
            f"{list(spec.mesh)}; a file is missing, or is a copy of another"
        )
    for point, terms in shards.items():
        forms = {(term.dtype, term.shape) for term in terms.values()}
        if len(forms) > 1 or any(term.ndim != len(spec.shape) for term in terms.values()):
            raise FormatError(f"the shard at {list(point)} does not fit {list(spec.shape)}")
    runs = [_runs(spec, dim, shards, files) for dim in range(len(spec.shape))]
    chunks = []
    for point, terms in shards.items():
        places = [_placed(along[point]) for along in runs]
        files.claim(max(math.prod(map(len, places)) - 1, 0) * _COST_OF_A_CHUNK)
        for place in product(*places):
            parts = [term.part(tuple(box for _, box in place)) for term in terms.values()]
            data = _Reduced(parts, spec.reductions[0][1]) if len(parts) > 1 else parts[0]
            chunks.append(Chunk(tuple(start for start, _ in place), data))
    return chunks


def _along(point: Point, mesh_dims: set[int]) -> Point:
    return tuple(at * (mesh_dim in mesh_dims) for mesh_dim, at in enumerate(point))


def _runs(
    spec: Spec, dim: int, shards: dict[Point, dict[Point, ViewRef]], files: RankFiles
) -> dict[Point, Runs]:
    """Return the indices along `dim` that each shard has."""
    held = {point: next(iter(terms.values())).shape[dim] for point, terms in shards.items()}

    def spend(count: int) -> None:
        if count:
            files.claim(count * _COST_OF_A_CHUNK)

    for splits in interpretations(spec.splits[dim]):
        runs = {point: indices_at(spec.shape[dim], splits, point, spend) for point in shards}
        sizes = {point: sum(map(len, each)) for point, each in runs.items()}
        if sizes == held:
            return runs
    point = next(point for point in held if held[point] != sizes[point])
    problem = "a gap" if held[point] < sizes[point] else "an overlap"
    raise FormatError(
        f"there is {problem}: the shard at {list(point)} of the mesh has {held[point]} indices "
        f"along dimension {dim}, and its placement gives it {sizes[point]}"
    )


def _placed(runs: Runs) -> list[tuple[int, range]]:
    """Return where each run starts in the whole tensor, and where it is in the local one."""
    starts = accumulate(map(len, runs), initial=0)
    return [
        (run.start, range(at, at + len(run))) for run, at in zip(runs, starts, strict=False) if run
    ]


class _Reduced(TensorRef):
    """The result of terms that the ranks have not yet reduced."""

    __slots__ = ("_operation", "_terms")

    def __init__(self, terms: list[ViewRef], operation: str) -> None:
        super().__init__(terms[0].dtype, terms[0].shape)
        self._terms, self._operation = terms, operation

    def read_box(self, box: Box) -> Array:
        is_narrow = self.dtype.category == "float" and self.dtype.itemsize < 4
        result = self._terms[0].read_box(box).astype(np.float32 if is_narrow else self.dtype.numpy)
        with np.errstate(all="ignore"):
            for term in self._terms[1:]:
                _REDUCTIONS[self._operation](result, term.read_box(box), out=result)
            if self._operation == "avg":
                result = np.asarray(result / len(self._terms))
            return result.astype(self.dtype.numpy, copy=False)

    def check(self) -> None:
        for term in self._terms:
            term.check()
