"""Archives of files, and their nesting.

The first byte says how the rest is wrapped. A change inside a compressed layer would seldom get
past its checksum, so the layers are added after the change, and those of the rest are recomputed.
"""

import gzip
import io
import json
import re
import tarfile
import zipfile

import numpy as np

import ivalue
from fuzz.file_seeds import check_file
from fuzz.tar_files import with_checksums


def zip_of(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


def tar_of(members, format=tarfile.PAX_FORMAT):
    """Text in the place of a member's bytes makes it a link to that name."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            if isinstance(content, str):
                header.type, header.linkname, content = tarfile.SYMTYPE, content, b""
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
        end = archive.offset + 2 * tarfile.BLOCKSIZE
    return file.getvalue()[:end]


WRAPPERS = [
    lambda data: data,
    gzip.compress,
    lambda data: zip_of({"a/b.zip": data}, zipfile.ZIP_DEFLATED),
    lambda data: tar_of({"a": data, "b": "a"}),
]


def saved(format):
    ivalue.save({"w": np.ones((2, 3), np.float32)[:, 1:]}, file := io.BytesIO(), format=format)
    return file.getvalue()


def seeds():
    shard, index = saved("safetensors"), json.dumps({"weight_map": {"w": "s"}}).encode()
    sharded = {"m/s": shard, "m/model.safetensors.index.json": index}
    for number, data in enumerate(
        [
            zip_of(sharded),
            zip_of({"a.pt": saved("torch"), "b": shard, "c.txt": b"cat\ndog\n"}),
            zip_of({"model_index.json": b"{}", "vae/model.safetensors": shard}, 8),
            tar_of(sharded | {"link": "m/s"}),
            tar_of({"long" * 30: shard}),
            tar_of({"long" * 30: shard}, tarfile.GNU_FORMAT),
            gzip.compress(shard, mtime=0),
        ]
    ):
        yield bytes([number]) + data


def check(data):
    layers, data = data[0] if data else 0, with_checksums(data[1:])
    data = re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", lambda entry: entry[1] + bytes(4), data)
    for shift in 0, 2, 4, 6:
        data = WRAPPERS[layers >> shift & 3](data)
    check_file(data)
