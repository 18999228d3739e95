"""Make files, sound and otherwise, for the tests of reading."""

import io
import pickle
import struct
import zipfile

import numpy as np
import torch

import ivalue
from ivalue.tensors.bridge import to_numpy


def saved(value, *, legacy=False, protocol=2):
    file = io.BytesIO()
    torch.save(value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    return file.getvalue()


def saved_by_us(value):
    ivalue.save(value, file := io.BytesIO())
    return file.getvalue()


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def archive_of(body, *storages, **others):
    """Return a checkpoint whose pickle is `body` between PROTO 2 and STOP."""
    members = {"data.pkl": b"\x80\x02" + body + b".", "version": b"3\n", **others}
    members |= {f"data/{key}": content for key, content in enumerate(storages)}
    return zipped({f"archive/{name}": content for name, content in members.items()})


def literal(value):
    """Return the instructions that push a plain value, with no use of the memo."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 2)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]


def name(qualified):
    return b"c%s\n%s\n" % tuple(part.encode() for part in qualified.rsplit(".", 1))


def group(*parts):
    """Return the instructions for a tuple. Parts given as bytes are instructions already."""
    return b"(" + b"".join(p if type(p) is bytes else literal(p) for p in parts) + b"t"


def call(qualified, *arguments):
    return name(qualified) + group(*arguments) + b"R"


def storage(count, key="0", kind="torch.FloatStorage", location="cpu"):
    return group("storage", name(kind), key, location, count) + b"Q"


def tensor(count, offset, shape, strides, **options):
    view = storage(count, **options), offset, shape, strides
    return call("torch._utils._rebuild_tensor_v2", *view, False, call("collections.OrderedDict"))


def floats(*numbers):
    return struct.pack(f"<{len(numbers)}f", *numbers)


def flipped(data, needle):
    """Return `data` with one bit changed in the first occurrence of `needle`."""
    at = data.index(needle)
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def assert_same_tensor(ours, theirs):
    """The same dtype, shape, strides and bits."""
    if isinstance(ours, torch.Tensor):
        assert (ours.storage_offset(), ours.stride()) == (theirs.storage_offset(), theirs.stride())
    ours, wanted = to_numpy(ours), to_numpy(theirs)
    assert (ours.dtype, ours.shape) == (wanted.dtype, wanted.shape)
    if ours.size:
        assert ours.strides == tuple(step * ours.itemsize for step in theirs.stride())
    assert np.ascontiguousarray(ours).tobytes() == np.ascontiguousarray(wanted).tobytes()
