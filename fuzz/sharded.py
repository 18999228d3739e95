"""The index of Hugging Face shards, and the metadata of a distributed checkpoint."""

import json
import pickle
import tempfile
import zipfile
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np

import ivalue
from ivalue import Foreign, Size


def saved(value, **options):
    ivalue.save(value, stream := BytesIO(), **options)
    return stream.getvalue()


PIECES = [saved(np.ones((2, 3), np.float32)), saved(np.zeros((1, 3), np.float32)), saved(7)]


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
    boxes = [(Size([0, 0]), Size([2, 3])), (Size([2, 0]), Size([1, 3]))]
    tensor = {
        "properties": record("TensorProperties", (ivalue.DType.float32,)),
        "size": Size([3, 3]),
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
    paths = {"w": ("model", 0, "w"), "step": ("model", 1)}
    fields = {"state_dict_metadata": entries, "storage_data": places, "planner_data": paths}
    archive = zipfile.ZipFile(BytesIO(saved(record("Metadata", fields), keep_foreign=True)))
    return archive.read("archive/data.pkl")


def seeds():
    yield metadata()
    weight_map = {"a": "one.safetensors", "b": "./one.safetensors", "c": "two.bin"}
    yield json.dumps({"metadata": {"total_size": 40}, "weight_map": weight_map}).encode()


def check(data):
    root = Path(folder().name)
    is_metadata = data.startswith(pickle.PROTO)
    table = root / (".metadata" if is_metadata else "model.index.json")
    table.write_bytes(data)
    ivalue.load(root if is_metadata else table)
