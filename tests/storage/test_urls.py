"""Checkpoints behind URLs, on servers that are slow, unreliable or up to no good."""

import json
import sys
import traceback
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.numpy
import torch

import ivalue
from ivalue.storage import retrying
from tests.files.making import members_of, saved, zipped
from tests.storage.server import Server

SECRET = "s3cr3t-t0ken"


def weights(seed=0, count=8):
    chance = np.random.default_rng(seed)
    return {f"w{n}": chance.random((1 if n % 2 else 500, 200), "f4") for n in range(count)}


def as_torch(arrays, **options):
    return saved({name: torch.from_numpy(array) for name, array in arrays.items()}, **options)


def sharded(arrays):
    homes = {name: f"shard {n % 2}.safetensors" for n, name in enumerate(arrays)}
    files = {"model.safetensors.index.json": json.dumps({"weight_map": homes}).encode()}
    for home in set(homes.values()):
        files[home] = safetensors.numpy.save({n: a for n, a in arrays.items() if homes[n] == home})
    return files


WEIGHTS = weights()
FILES = {
    "w.pt": as_torch(WEIGHTS),
    "w.safetensors": safetensors.numpy.save(WEIGHTS),
    "legacy.pt": as_torch(WEIGHTS, legacy=True),
    "deflated.pt": zipped(members_of(as_torch(WEIGHTS)), zipfile.ZIP_DEFLATED),
    **{f"model/{name}": data for name, data in sharded(WEIGHTS).items()},
}
NAMES = [*list(FILES)[:5], "model", "model/"]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retrying, "_PAUSES", (0,) * 4)
    with Server(dict(FILES)) as running:
        yield running


@pytest.fixture
def memory():
    system = fsspec.filesystem("memory")
    system.pipe({f"/bucket/{name}": data for name, data in FILES.items()})
    yield system
    system.rm("/bucket", recursive=True)


def assert_weights(loaded):
    np.testing.assert_equal(dict(loaded), WEIGHTS)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("has_ranges", [True, False])
def test_files_indexes_and_folders_load(server, name, has_ranges):
    server.has_ranges = has_ranges
    assert_weights(ivalue.load(f"{server.url}/{name}", mmap=True))
    assert server.traffic()[1] < 1.2 * len(FILES["w.pt"])


@pytest.mark.parametrize("name", NAMES)
def test_any_file_system_serves(memory, name):
    assert_weights(ivalue.load(f"memory://bucket/{name}"))


def test_a_file_url_is_a_path(tmp_path):
    (tmp_path / "w.pt").write_bytes(FILES["w.pt"])
    assert_weights(ivalue.load(f"file://{tmp_path}/w.pt"))


@pytest.mark.parametrize("save", [as_torch, safetensors.numpy.save])
@pytest.mark.parametrize("extra", [0, 2000])
def test_a_listing_and_one_tensor_take_few_requests_and_bytes(server, save, extra):
    arrays = WEIGHTS | {f"bias.{n}": np.full(64, n, "f4") for n in range(extra)}
    data = server.files["big"] = save(arrays)
    headers = len(data) - sum(array.nbytes for array in arrays.values())
    with ivalue.open(f"{server.url}/big") as checkpoint:
        assert {name: ref.shape for name, ref in checkpoint.items()} == {
            name: array.shape for name, array in arrays.items()
        }
        requests, sent = server.traffic()
        assert requests <= 4
        assert sent <= headers + 128_000
        for read, wanted in [
            (checkpoint["w2"].read, arrays["w2"]),
            (lambda: checkpoint["w4"][100:110], arrays["w4"][100:110]),
        ]:
            np.testing.assert_array_equal(read(), wanted)
            requests, sent = server.traffic()
            assert requests <= 2
            assert sent <= wanted.nbytes + 64_000


def test_a_load_shares_its_bytes_among_connections(server):
    server.files["big"] = as_torch(arrays := weights(count=60))
    server.latency, server.rate = 0.005, 200e6
    np.testing.assert_equal(ivalue.load(f"{server.url}/big"), arrays)
    requests, sent = server.traffic()
    assert 8 <= requests <= 20
    assert sent < len(server.files["big"]) + 128_000


@pytest.mark.parametrize("name", NAMES)
def test_converting_and_casting_take_few_requests(server, tmp_path, name):
    wanted = {key: array.astype(np.float16) for key, array in WEIGHTS.items()}
    ivalue.convert(f"{server.url}/{name}", tmp_path / "out.pt", dtype="float16")
    np.testing.assert_equal(dict(ivalue.load(tmp_path / "out.pt")), wanted)
    assert server.traffic()[0] <= 16
    np.testing.assert_equal(ivalue.load(f"{server.url}/{name}", dtype="float16"), wanted)
    assert server.traffic()[0] <= 16


def test_a_damaged_tensor_fails_its_crc(server):
    data = bytearray(FILES["w.pt"])
    data[len(data) // 3] ^= 1
    server.files["w.pt"] = bytes(data)
    with pytest.raises(ivalue.FormatError, match="CRC"):
        ivalue.load(f"{server.url}/w.pt")


@pytest.mark.parametrize("has_ranges", [True, False])
def test_dropped_connections_and_busy_servers_are_retried(server, has_ranges):
    server.has_ranges, server.statuses = has_ranges, [503, 429]
    server.drops, server.drop_after = 4 if has_ranges else 2, 700_000
    assert_weights(ivalue.load(f"{server.url}/w.safetensors"))
    assert server.drops < (4 if has_ranges else 2)


def test_a_server_may_send_less_than_the_range(server):
    server.longest_range = 20_000
    assert_weights(ivalue.load(f"{server.url}/w.pt"))


def test_a_server_may_stop_serving_ranges(server):
    with ivalue.open(f"{server.url}/w.safetensors") as checkpoint:
        server.has_ranges = False
        np.testing.assert_array_equal(checkpoint["w6"].read(), WEIGHTS["w6"])


def test_a_download_goes_on_from_where_it_stopped(server):
    server.files["one"] = safetensors.numpy.save(arrays := {"w": np.arange(1_500_000.0)})
    server.drops, server.drop_after, server.rate = 100, 1_500_000, 400e6
    np.testing.assert_equal(ivalue.load(f"{server.url}/one"), arrays)
    assert server.drops < 94


def test_retries_end(server):
    server.drops = 100
    with pytest.raises(ivalue.RemoteError, match="after 5 tries"):
        ivalue.load(f"{server.url}/w.pt")


def read_after(change, url):
    with ivalue.open(url) as checkpoint:
        change()
        checkpoint["w2"].read()


@pytest.mark.parametrize("has_versions", [True, False])
@pytest.mark.parametrize("count", [8, 1, 9])
def test_a_file_that_changes_is_an_error(server, has_versions, count):
    server.has_versions = has_versions
    other = {"w.safetensors": safetensors.numpy.save(weights(1, count))}
    with pytest.raises(ivalue.RemoteError, match="changed"):
        read_after(lambda: server.files.update(other), f"{server.url}/w.safetensors")


def test_a_file_that_changes_on_a_file_system_is_an_error(memory):
    path, other = "/bucket/w.safetensors", safetensors.numpy.save(weights(1))
    with pytest.raises(ivalue.RemoteError, match="changed"):
        read_after(lambda: memory.pipe(path, other), f"memory:/{path}")


def test_a_redirect_is_followed_without_the_token(server):
    with Server(FILES) as other:
        server.redirects["moved"] = f"{other.url}/w.pt"
        options = {"headers": {"Authorization": f"Bearer {SECRET}"}}
        assert_weights(ivalue.load(f"{server.url}/moved", storage_options=options))
    assert all(SECRET in headers["Authorization"] for _, headers in server.requests)
    assert not any("Authorization" in headers for _, headers in other.requests)


def test_a_signed_query_is_sent_as_it_is_for_each_shard(server):
    query = f"?sig={SECRET}%2F%3D&x=a%7Eb"
    assert_weights(ivalue.load(f"{server.url}/model/model.safetensors.index.json{query}"))
    assert all(path.endswith(query) for path, _ in server.requests)


@pytest.mark.parametrize("name", ["missing", "forbidden", "junk", "loop", "dropped", "index.json"])
def test_secrets_stay_out_of_errors(server, name):
    server.files |= {"junk": b"junk", "dropped": b"junk"}
    server.files["index.json"] = b'{"weight_map": {"w": "missing"}}'
    server.redirects["loop"] = f"/loop?sig={SECRET}"
    server.statuses, server.drops = [403] * (name == "forbidden"), 9 * (name == "dropped")
    url = f"{server.url.replace('//', f'//me:{SECRET}@')}/{name}?sig={SECRET}#{SECRET}"
    with pytest.raises(ivalue.Error) as caught:
        ivalue.load(url, storage_options={"headers": {"X-Key": SECRET}})
    assert server.url in str(caught.value)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("shard", ["../w.pt", "/w.pt", "{}/w.pt", "%2e%2e/w.pt", "zip://::{}/w.pt"])
def test_an_index_reaches_only_its_own_prefix(server, tmp_path, shard):
    index = json.dumps({"weight_map": {"w0": shard.format(server.url)}}).encode()
    server.files["model/evil.index.json"] = index
    with pytest.raises((ivalue.FormatError, ivalue.MissingFileError)):
        ivalue.load(f"{server.url}/model/evil.index.json")
    assert all(path.startswith("/model/") and "%2e" not in path for path, _ in server.requests)
    server.traffic()
    (tmp_path / "evil.index.json").write_bytes(index)
    with pytest.raises((ivalue.FormatError, ivalue.MissingFileError)):
        ivalue.load(tmp_path / "evil.index.json")
    assert server.requests == []


def test_torch_load_and_paths_take_no_url(server):
    with pytest.raises(ivalue.UsageError, match="is a URL"):
        ivalue.torch_load(f"{server.url}/w.pt")
    with pytest.raises(ivalue.MissingFileError):
        ivalue.load(Path(f"{server.url}/w.pt"))
    assert server.requests == []


def test_a_missing_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ivalue.DependencyError, match=r"ivalue\[remote\]"):
        ivalue.load(f"{server.url}/w.pt")
