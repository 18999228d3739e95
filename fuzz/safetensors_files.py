"""The safetensors header. The input is its text, and the length is put in front of it."""

import json
import struct

from fuzz.file_seeds import STORAGE, check_file


def seeds():
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "I64", "shape": [2, 3], "data_offsets": [0, 48]},
        "b": {"dtype": "F4", "shape": [32], "data_offsets": [48, 64]},
        "c": {"dtype": "BOOL", "shape": [0], "data_offsets": [64, 64]},
    }
    yield json.dumps(header).encode()


def check(data):
    check_file(struct.pack("<Q", len(data)) + data + STORAGE)
