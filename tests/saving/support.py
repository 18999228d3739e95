"""Helpers that the tests of saving share."""

import io
import zipfile

import torch

import ivalue
from ivalue.cli import main


def saved(value, **options):
    stream = io.BytesIO()
    ivalue.save(value, stream, **options)
    return stream.getvalue()


def through_torch(value, **options):
    """Save here, and load with torch's default safe mode."""
    return torch.load(io.BytesIO(saved(value, **options)))


def through_ivalue(value, **options):
    return ivalue.load(saved(value, **options))


def storage_bytes(data):
    """Return the content of each storage in a zip file, checked against its CRC."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [archive.read(name) for name in archive.namelist() if "/data/" in name]


def command(capsys, *arguments):
    """Run a command in this process. Return its status and all that it printed."""
    status = main(list(map(str, arguments)))
    return status, "".join(capsys.readouterr())


def doubled(leaf, levels):
    """Return a small value with 2**levels paths to `leaf`."""
    for _ in range(levels):
        leaf = [leaf, leaf]
    return leaf
