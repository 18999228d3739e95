"""The fixed parts of a zip file, for the reader and the writer."""

from __future__ import annotations

import struct

STORED, DEFLATED = 0, 8
FULL_16, FULL_32 = 0xFFFF, 0xFFFF_FFFF
"""A field with all its bits set leaves the real number to zip64."""
ZIP64_TAG = 1
EXTRA_FIELD = struct.Struct("<HH")
"""The tag and the length with which each extra field of a record starts."""


class Part:
    """A signature, and the fields that follow it with their `struct` codes."""

    def __init__(self, signature: bytes, **fields: str) -> None:
        self.signature, self._fields = signature, fields
        self.size = self.only("").size

    def offset_of(self, name: str) -> int:
        before = list(self._fields.values())[: list(self._fields).index(name)]
        return struct.calcsize("<4s" + "".join(before))

    def only(self, names: str) -> struct.Struct:
        """Return the layout of the signature and of these fields, which are named in their order.

        The other fields are skipped when it is read, and are zero when it is written.
        """
        wanted = names.split()
        assert wanted == [name for name in self._fields if name in wanted]
        codes = (
            code if name in wanted else f"{struct.calcsize('<' + code)}x"
            for name, code in self._fields.items()
        )
        return struct.Struct("<4s" + "".join(codes))


_RECORD = {
    **dict.fromkeys(("version", "flags", "method", "time", "date"), "H"),
    **dict.fromkeys(("crc", "stored_size", "size"), "I"),
    **dict.fromkeys(("name_length", "extra_length"), "H"),
}

LOCAL_HEADER = Part(b"PK\3\4", **_RECORD)
DESCRIPTOR = Part(b"PK\7\10", crc="I", stored_size="I", size="I")
DESCRIPTOR64 = Part(b"PK\7\10", crc="I", stored_size="Q", size="Q")
ENTRY = Part(
    b"PK\1\2",
    made_by="H",
    **_RECORD,
    comment_length="H",
    disk="H",
    attributes="4s",
    mode="H",
    offset="I",
)
END = Part(b"PK\5\6", disks="4s", on_disk="H", count="H", size="I", start="I", comment_length="H")
END64 = Part(
    b"PK\6\6",
    length="Q",
    made_by="H",
    version="H",
    disks="8s",
    on_disk="Q",
    count="Q",
    size="Q",
    start="Q",
)
LOCATOR = Part(b"PK\6\7", disk="I", offset="Q", disks="I")
