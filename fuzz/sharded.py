"""The index of Hugging Face shards, and the metadata of a distributed checkpoint.

An input that starts with a brace is the text of an index. Any other is a list of edits to valid
metadata, two bytes each: almost no change to the bytes of a pickle gets as far as these checks.
"""

import json
import tempfile
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np

import ivalue
from ivalue import DType, Foreign
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.reading import Reading
from ivalue.formats.sharded.distributed_checkpoint import read_contents
from ivalue.formats.sharded.distributed_metadata import parse_metadata
from ivalue.storage.folders import LocalFolder


def saved(value):
    ivalue.save(value, stream := BytesIO())
    return stream.getvalue()


PIECES = [saved(np.ones((2, 3), np.float32)), saved(np.ones((1, 3), np.float32)), saved(7)]
VALUES = [
    *(0, 1, 2, 3, 4, -1, 2**31, 2**62, 2**63, len(PIECES[0]), True, None, 1.5, b"w"),
    *("", "w", "step", "model", ".", "../data.distcp", "two.bin", "\0", "\ud800", "x" * 5000),
    *((), (0,), (0, 0), (0, 2**62, 2**62), (1,) * 64, (1,) * 65, np.ones(2), *DType),
]


@cache
def folder():
    """Return a temporary folder with the data that the seeds refer to."""
    made = tempfile.TemporaryDirectory()
    Path(made.name, "data.distcp").write_bytes(b"".join(PIECES))
    ivalue.save({"a": np.ones(2), "b": np.ones(1)}, Path(made.name, "one.safetensors"))
    ivalue.save({"c": np.ones(2)}, Path(made.name, "two.bin"))
    return made


def record(name, state, module="metadata"):
    return Foreign(f"torch.distributed.checkpoint.{module}.{name}", state=state)


def metadata():
    boxes = [([0, 0], [2, 3]), ([2, 0], [1, 3])]
    tensor = {
        "properties": record("TensorProperties", {"dtype": DType.float32}),
        "size": [3, 3],
        "chunks": [record("ChunkStorageMetadata", {"offsets": o, "sizes": s}) for o, s in boxes],
    }
    places, offset = {}, 0
    keys = [("w", boxes[0][0]), ("w", boxes[1][0]), ("step", None)]
    for (name, start), piece in zip(keys, PIECES, strict=True):
        place = {"relative_path": "data.distcp", "offset": offset, "length": len(piece)}
        index = record("MetadataIndex", {"fqn": name, "offset": start})
        places[index] = record("_StorageInfo", place, "filesystem")
        offset += len(piece)
    entries = {
        "w": record("TensorStorageMetadata", tensor),
        "step": record("BytesStorageMetadata", None),
    }
    paths = {"w": ["model", 0, "w"], "step": ["model", 1]}
    fields = {"state_dict_metadata": entries, "storage_data": places, "planner_data": paths}
    return record("Metadata", fields)


def slots(node):
    """Yield each list or dict in `node` with each of its keys."""
    node = (node.state, *node.args) if isinstance(node, Foreign) else node
    for item in node if isinstance(node, tuple) else ():
        yield from slots(item)
    if isinstance(node, list | dict):
        for key in range(len(node)) if isinstance(node, list) else node:
            yield node, key
            yield from slots(key)
            yield from slots(node[key])


def edited(edits):
    table = metadata()
    places = list(slots(table))
    choices = [*VALUES, *(parent[key] for parent, key in places), [], {}]
    for place, choice in zip(edits[::2], edits[1::2], strict=False):
        parent, key = places[place % len(places)]
        parent[key] = choices[choice % len(choices)]
    return table


def seeds():
    yield b"\0"
    weight_map = {"a": "one.safetensors", "b": "./one.safetensors", "c": "two.bin"}
    yield json.dumps({"metadata": {"total_size": 40}, "weight_map": weight_map}).encode()


def check(data):
    root = Path(folder().name)
    if data.startswith(b"{"):
        (index := root / "model.index.json").write_bytes(data)
        ivalue.load(index)
        return
    contents = parse_metadata(edited(data[:16]))
    state = read_contents(contents, OpenedFolder(LocalFolder(str(root)), "", Reading()))
    assert all(tensor.all() for tensor in ivalue.state_dict(state).values()), "a part was not read"
