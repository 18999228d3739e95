"""The legacy stream, also where it lies inside a plain pickle."""

import pickle
import struct

from fuzz.file_seeds import STORAGE, call, check_file, group, name, tensor_pickles

check = check_file


def stream(pickled):
    parts = [pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}, ["0"])]
    return b"".join([*parts[:3], pickled, parts[3], struct.pack("<q", 8), STORAGE])


def seeds():
    for view in None, ("1", 0, 8):
        yield from (
            stream(pickled) for pickled in tensor_pickles(view) if b"LongStorage" in pickled
        )
    bare = stream(group("storage", name("torch.LongStorage"), "0", "cpu", 8, None) + b"Q.")
    yield b"\x80\x03" + call("torch.storage._load_from_bytes", pickle.dumps(bare, 3)[2:-1]) + b"."
