"""Compare results with torch's, and edit the members of an archive."""

import dataclasses
import io
import json
import zipfile

import numpy as np

from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.bridge import is_torch_tensor, to_numpy
from tests.files import making


def assert_same(ours, theirs, tolerance=1e-4):
    if dataclasses.is_dataclass(theirs):
        theirs = vars(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()), tolerance)
    elif isinstance(theirs, list | tuple):
        assert isinstance(ours, list) == isinstance(theirs, list)
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other, tolerance)
    elif is_tensor(theirs):
        assert (dtype_of(ours), tuple(ours.shape)) == (dtype_of(theirs), tuple(theirs.shape))
        pair = [to_numpy(it) if is_torch_tensor(it) else it for it in (ours, theirs)]
        mine, other = (it.astype(np.complex128) for it in pair)
        np.testing.assert_allclose(mine, other, tolerance, tolerance)
    else:
        assert (type(ours), ours) == (type(theirs), theirs)


def members_of(data):
    """Return the members of an archive by their names below its root folder."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(members):
    return making.zipped({f"model/{name}": content for name, content in members.items()})


def edited(data, edit, name="models/model.json"):
    """Return an archive after `edit` has changed one of its JSON members in place."""
    members = members_of(data)
    edit(document := json.loads(members[name]))
    return zipped(members | {name: json.dumps(document).encode()})
