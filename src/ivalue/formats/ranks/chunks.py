"""Make one tensor of the chunks that the ranks hold, of which some may be replicas."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable

from ivalue.formats.ranks.files import RankFiles
from ivalue.tensors.joining import Chunk, JoinedRef
from ivalue.types.dtypes import DType


class ChunkJoiner:
    """Gives one ref for tensors whose chunks are the same views, so tied weights stay tied."""

    def __init__(self, files: RankFiles) -> None:
        self._files = files
        self._joined: dict[Hashable, JoinedRef] = {}

    def join(
        self, name: str, dtype: DType, shape: tuple[int, ...], chunks: Iterable[Chunk]
    ) -> JoinedRef:
        """Of chunks with the same box, the first is taken."""
        boxes: dict[Hashable, Chunk] = {}
        for chunk in chunks:
            kept = boxes.setdefault((chunk.start, chunk.data.shape), chunk)
            if kept is not chunk and not self._files.are_equal(kept.data, chunk.data):
                self._files.unequal.append(name)
        views = tuple((each.start, each.data.view_key) for each in boxes.values() if each.data.size)
        key = dtype, shape, views or name
        if key not in self._joined:
            self._files.claim(math.prod(shape) * dtype.itemsize)
            self._joined[key] = JoinedRef(dtype, shape, list(boxes.values()))
        return self._joined[key]
