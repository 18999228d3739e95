"""The zip container. Its CRCs are zeroed, as torch may write them, so that changes get past."""

import io
import re
import zipfile

from fuzz.file_seeds import STORAGE, check_file, tensor_pickles


def archive_around(pickled, compression=zipfile.ZIP_STORED, byteorder=b"little"):
    file = io.BytesIO()
    members = {"data.pkl": pickled, "data/0": STORAGE, "byteorder": byteorder, "version": b"3"}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"a/{name}"), content, compression)
    return file.getvalue()


def seeds():
    for pickled in list(tensor_pickles())[:4]:
        yield archive_around(pickled)
        yield archive_around(pickled, zipfile.ZIP_DEFLATED, b"big")


def check(data):
    check_file(re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", lambda entry: entry[1] + bytes(4), data))
