"""The old tar. The checksums of its headers are recomputed, so that changes get past."""

import io
import pickle
import struct
import tarfile

from fuzz.file_seeds import STORAGE, check_file, group, name


def seeds():
    storage = group(7, "cpu", name("torch.LongStorage")) + b"." + struct.pack("<q", 8) + STORAGE
    layout = struct.pack("<i4x5q", 2, 2, 2, 1, 2, 0)
    members = {
        "pickle": b"\x80\x02(U\x019QU\x017Qt.",
        "tensors": b"K\x01." + group(9, 8, name("torch.LongTensor")) + b"." + layout,
        "storages": b"K\x01." + storage + pickle.dumps([(8, 7, 1, 4)], 2),
    }
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for member, content in members.items():
            header = tarfile.TarInfo(member)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    yield file.getvalue()[: 6 * tarfile.BLOCKSIZE]


def with_checksums(data):
    data = bytearray(data)
    for at in range(0, len(data) - tarfile.BLOCKSIZE + 1, tarfile.BLOCKSIZE):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + tarfile.BLOCKSIZE])
    return bytes(data)


def check(data):
    check_file(with_checksums(data))
