"""Whatever goes wrong while saving, the old file stays whole."""

import io
import os
import signal
import stat
import struct
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch

import ivalue
from ivalue.storage.replacement import Replacement
from tests.processes import run_without_torch
from tests.saving.support import saved

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and signals")
SAVE_LARGE = "import ivalue, numpy\nivalue.save({'a': numpy.ones(1 << 20)}, sys.argv[1])"
LIMIT_SIZE = "import resource, signal; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))\n"


@pytest.fixture(params=["old.pt", "old.safetensors"])
def old(request, tmp_path):
    ivalue.save({"a": np.arange(3)}, tmp_path / request.param)
    return tmp_path / request.param


def is_whole(path):
    return ivalue.load(path)["a"].tolist() == [0, 1, 2]


def test_an_unsupported_value_half_way(old):
    with pytest.raises(ivalue.UnsupportedValueError):
        ivalue.save({"a": np.ones(9), "b": print}, old)
    assert is_whole(old) and list(old.parent.iterdir()) == [old]


@posix
def test_a_full_disk(old):
    done = run_without_torch(LIMIT_SIZE + SAVE_LARGE, old, check=False)
    assert "File too large" in done.stderr
    assert is_whole(old) and list(old.parent.iterdir()) == [old]


@posix
def test_a_kill_half_way(old):
    kill = "import os; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    done = run_without_torch(LIMIT_SIZE + kill + SAVE_LARGE, old, check=False, cwd=old.parent)
    assert done.returncode == -signal.SIGXFSZ and is_whole(old)
    (stray,) = old.parent.glob(".*.partial")
    with pytest.raises(ivalue.FormatError):
        ivalue.load(stray)


@posix
def test_the_new_file_is_synced_before_it_takes_the_name_and_the_permissions(old, monkeypatch):
    old.chmod(0o640)
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), is_whole(old))))
    ivalue.save({"a": np.ones(5)}, old)
    ((facts, old_was_there),) = synced
    assert old_was_there and (facts.st_ino, facts.st_size) == (
        old.stat().st_ino,
        old.stat().st_size,
    )
    assert stat.S_IMODE(old.stat().st_mode) == 0o640


@posix
def test_a_new_file_has_the_permissions_of_any_other(old):
    (old.parent / "other").touch()
    assert old.stat().st_mode == (old.parent / "other").stat().st_mode


@posix
def test_a_symbolic_link_is_followed(old):
    (link := old.with_stem("link")).symlink_to(old.name)
    ivalue.save({"a": np.ones(1)}, link)
    assert link.is_symlink() and ivalue.load(old)["a"].tolist() == [1]


@posix
def test_saving_over_the_file_that_a_value_is_mapped_from(old):
    mapped = ivalue.load(old, mmap=True)
    ivalue.save({"first": np.ones(999), **mapped}, old)
    assert is_whole(old) and mapped["a"].tolist() == [0, 1, 2]


@posix
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=ivalue.save, args=([1], pipe))
    writer.start()
    assert ivalue.load(pipe.read_bytes()) == [1]
    writer.join()
    assert pipe.is_fifo()


def test_a_raw_stream_that_takes_a_little_at_a_time():
    class Slow(io.RawIOBase):
        taken = b""

        def writable(self):
            return True

        def write(self, data):
            self.taken += bytes(data[:1000])
            return min(len(data), 1000)

    ivalue.save(np.arange(9999), stream := Slow())
    assert not stream.closed and ivalue.load(stream.taken).tolist() == list(range(9999))


def test_bad_destinations_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing.a\.pt"):
        ivalue.save(1, tmp_path / "missing" / "a.pt")
    with pytest.raises(OSError, match=tmp_path.name):
        ivalue.save(1, tmp_path)
    for destination in (None, io.StringIO(), {"swapped": "arguments"}):
        with pytest.raises(ivalue.UsageError, match="a path or a binary file"):
            ivalue.save("a.pt", destination)
    with pytest.raises(ivalue.UsageError, match="unknown format 'onnx'"):
        ivalue.save(1, tmp_path / "a", format="onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's access lists")
def test_an_access_list_is_kept(old):
    anyone = 2**32 - 1
    rules = [(1, 6, anyone), (2, 6, 12345), (4, 0, anyone), (16, 6, anyone), (32, 0, anyone)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *rule) for rule in rules)
    try:
        os.setxattr(old, "system.posix_acl_access", listed)
    except OSError as error:
        pytest.skip(f"this file system has no access lists: {error}")
    ivalue.save({"a": np.ones(5)}, old)
    assert os.getxattr(old, "system.posix_acl_access") == listed


@posix
@pytest.mark.parametrize("is_named", [False, True])
def test_an_open_descriptor_gets_the_data(tmp_path, is_named):
    with open(tmp_path / "file", "w+b") as file:
        if not is_named:
            os.unlink(file.name)
        ivalue.save({"a": np.arange(3)}, path := f"/dev/fd/{file.fileno()}")
        ivalue.save(ivalue.load(path, mmap=True), path)
        file.seek(0)
        assert is_whole(file.read()) and len(list(tmp_path.iterdir())) == is_named


def test_an_interrupt_leaves_no_retired_file(tmp_path, monkeypatch):
    def interrupted(path):
        monkeypatch.undo()
        raise KeyboardInterrupt

    for path in (paths := [tmp_path / "a", tmp_path / "b"]):
        path.write_text("old")
    monkeypatch.setattr(os, "unlink", interrupted)
    with pytest.raises(KeyboardInterrupt), Replacement(paths) as files, files.create(paths[0]) as a:
        a.write(b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize("write", [ivalue.dumps, saved, partial(saved, format="safetensors")])
def test_a_freed_storage_on_an_accelerator_is_refused(write):
    class OnDevice(torch.Tensor):
        is_cpu = False

    flat = torch.ones(2000)
    views = {
        name: part.as_subclass(OnDevice) for name, part in zip("ab", flat.chunk(2), strict=True)
    }
    flat.untyped_storage().resize_(0)
    with pytest.raises(ivalue.UnsupportedValueError, match="no memory"):
        write(views)


@posix
def test_a_command_needs_no_standard_output(old):
    command = 'exec "$0" -m ivalue verify "$1" >&-'
    assert subprocess.run(["sh", "-c", command, sys.executable, old], check=False).returncode == 0
