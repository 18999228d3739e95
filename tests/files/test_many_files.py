"""Inputs with more files than a process may keep open, and with links between their members."""

import io
import os
import stat
import zipfile

import numpy as np
import pytest
import torch

import ivalue
from tests.files.making import saved

_COUNT = 150


@pytest.fixture
def few_descriptors():
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 100, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    for n in range(_COUNT):  # every other one is too large to be read in one call
        ivalue.save({"w": np.full(3 + n % 2 * 20_000, n, "f4")}, tmp_path / "run" / f"{n:03}.pt")
    return tmp_path / "run"


def test_jobs_take_more_files_than_can_be_open(folder, few_descriptors, tmp_path):
    assert "max 149" in str(ivalue.inspect(folder, stats=True, all=True))
    ivalue.convert(folder, tmp_path / "all.safetensors")
    with ivalue.open(folder) as left, ivalue.open(tmp_path / "all.safetensors") as right:
        assert ivalue.diff(left, right) == []
        assert [ref[0] for ref in left.values()] == list(range(_COUNT))


def test_a_file_that_is_not_kept_open_must_not_change(folder, few_descriptors):
    with ivalue.open(folder) as checkpoint:
        ivalue.save({"w": np.zeros(20_003, "f4")}, folder / "149.pt")
        with pytest.raises(ivalue.FormatError, match="was changed"):
            list(checkpoint.values())[-1].read()


def zip_with_links(**links):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("run/epoch3.ckpt", saved({"w": torch.ones(2)}))
        for name, target in links.items():
            link = zipfile.ZipInfo(f"run/{name}.ckpt")
            link.external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(link, target)
    return file.getvalue()


def test_a_link_in_a_zip_leads_to_its_member():
    data = zip_with_links(last="epoch3.ckpt", best="../run/last.ckpt")
    assert ivalue.load(data, member="run/best.ckpt")["w"].tolist() == [1, 1]
    assert [each.tolist() for each in ivalue.state_dict(ivalue.load(data)).values()] == [[1, 1]] * 3
    assert ivalue.verify(data).status == "clean"


@pytest.mark.parametrize("target", ["../../elsewhere.ckpt", "/run/epoch3.ckpt", "last.ckpt"])
def test_a_link_that_leads_to_no_member_is_not_read(target):
    data = zip_with_links(last=target)
    with pytest.raises(ivalue.FormatError, match=r"'last\.ckpt' is not a regular file"):
        ivalue.load(data)
    assert ivalue.verify(data).status == "unreadable"


def test_verify_reads_a_pickle_that_is_marked_as_a_link():
    assert ivalue.verify(zip_with_links(last="cos\ngetcwd\n(tR.")).status == "dangerous"


def test_a_linked_file_counts_once_in_the_size_of_a_folder(tmp_path):
    ivalue.save({"w": np.zeros(250_000, "f4")}, tmp_path / "epoch3.ckpt")
    (tmp_path / "last.ckpt").symlink_to("epoch3.ckpt")
    assert str(ivalue.inspect(tmp_path)).splitlines()[0].endswith(" 1 MB")
