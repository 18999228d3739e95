"""Every command takes a URL, gives what it gives for the file, and prints no secret."""

import gzip
import io
import json
import tarfile
import warnings

import numpy as np
import pytest
import torch
from torch.distributed import checkpoint

import ivalue
from ivalue.cli import main
from tests.files.making import zipped
from tests.storage.server import Server
from tests.storage.test_urls import FILES, SECRET, WEIGHTS, assert_weights


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, script, tar = tmp_path_factory.mktemp("ranks"), io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        checkpoint.save({n: torch.from_numpy(a) for n, a in WEIGHTS.items()}, checkpoint_id=folder)
        torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 3), torch.ones(2)), script)
    with tarfile.open(fileobj=tar, mode="w") as archive:
        (member := tarfile.TarInfo("w.pt")).size = len(FILES["w.pt"])
        archive.addfile(member, io.BytesIO(FILES["w.pt"]))
    files = FILES | {f"ranks/{path.name}": path.read_bytes() for path in folder.iterdir()}
    files |= {"w.tar": tar.getvalue(), "w.zip": zipped({"w.pt": FILES["w.pt"]})}
    files |= {"w.pt.gz": gzip.compress(FILES["w.pt"], 1), "m.jit": script.getvalue(), "junk": b"?"}
    with Server(files) as running:
        yield running


@pytest.fixture
def command(server, capsys):
    def run(*arguments):
        status = main([str(each).replace("URL:", f"{server.url}/") for each in arguments])
        printed = capsys.readouterr()
        assert SECRET not in printed.out + printed.err
        return status, printed.out + printed.err

    return run


def signed(name):
    return f"URL:{name}?sig={SECRET}"


@pytest.mark.parametrize(
    "name", ["w.pt", "w.safetensors", "legacy.pt", "model", "ranks", "w.tar", "w.zip", "w.pt.gz"]
)
def test_checkpoints_of_each_kind(server, command, tmp_path, name):
    for options in [], ["--json"], ["--stats"]:
        status, printed = command("inspect", signed(name), *options)
        assert status == 0
        assert "w6" in printed
    assert command("verify", signed(name))[0] == 0
    assert json.loads(command("verify", "--json", signed(name))[1])[0]["status"] == "clean"
    assert command("diff", signed(name), signed("w.safetensors"), "--tensors")[0] == 0
    server.traffic()
    assert command("convert", signed(name), tmp_path / "out.safetensors")[0] == 0
    requests, sent = server.traffic()
    assert requests <= 20
    assert sent < 1.3 * len(FILES["w.pt"])
    assert_weights(ivalue.load(tmp_path / "out.safetensors"))


def test_a_script_module(server, command, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(2, "f4"))
    assert "aten::linear" in command("graph", signed("m.jit"))[1]
    assert command("run", signed("m.jit"), tmp_path / "x.npy", "-o", tmp_path / "y.npy")[0] == 0
    wanted = ivalue.load(server.files["m.jit"])(np.ones(2, "f4"))
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), wanted)


@pytest.mark.parametrize("name", ["junk", "missing"])
def test_failures_name_the_url_without_its_secret(server, command, tmp_path, name):
    url = signed(name)
    for arguments in [
        *([job, url] for job in ("inspect", "verify", "graph", "run")),
        ["verify", "--json", url],
        ["diff", url, url],
        ["convert", url, tmp_path / "out.pt"],
    ]:
        status, printed = command(*arguments)
        assert status != 0
        assert f"{server.url}/{name}" in printed


@pytest.mark.parametrize("job", ["graph", "run"])
def test_a_checkpoint_is_no_module(command, job):
    assert command(job, signed("w.pt"))[0] != 0


def test_a_file_that_cannot_be_fetched_is_neither_clean_nor_damaged(server, command):
    server.statuses.append(403)
    status, printed = command("verify", "--json", signed("w.pt"))
    assert status != 0
    assert json.loads(printed)[0]["status"] not in ("clean", "damaged")


def test_a_url_is_not_written_to(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed = command("convert", signed("w.pt"), signed("out.pt"))
    assert status != 0
    assert "is a URL" in printed
