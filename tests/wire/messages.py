"""Messages written by hand from docs/wire-format.md, with none of the library's own code."""

import struct

import ormsgpack


def record(number):
    return ormsgpack.Ext(0, number.to_bytes(4, "big"))


def tensor(number):
    return ormsgpack.Ext(1, number.to_bytes(4, "big"))


def batched(number):
    return ormsgpack.Ext(2, number.to_bytes(4, "big"))


def message(*records, arrays=(), blocks=(), buffers=(), version=1):
    """Return the frames that hold these records, each a list or its packed bytes."""
    packed = [each if isinstance(each, bytes) else ormsgpack.packb(each) for each in records]
    body = ormsgpack.packb([list(map(len, buffers)), [], blocks, arrays, packed])
    return [b"\x89IVW" + struct.pack("<IQ", version, len(body)) + body, *buffers]


def tags_in(data):
    """Return the tags of the records in the header that `data` starts with."""
    records = ormsgpack.unpackb(data[16 : 16 + int.from_bytes(data[8:16], "little")])[4]
    return {ormsgpack.unpackb(each, ext_hook=lambda *_: None)[0] for each in records}
