"""The pattern for a tensor's instructions decodes just as the machine does."""

import pickletools
import random

import numpy as np
import pytest
import torch

import ivalue
from ivalue.formats.pickle import machine, tensor_pattern
from tests.files.making import members_of, saved, saved_by_us, zipped


def varied_tensors(count):
    chance, tensors = random.Random(0), {}
    for n in range(count):
        shape = [chance.choice([0, 1, 2, 3]) for _ in range(chance.randrange(6))]
        tensor = torch.rand(shape).to(chance.choice([torch.float32, torch.float16, torch.int64]))
        tensors[f"t{n}"] = chance.choice([tensor, tensor.permute(*range(len(shape))[::-1] or [()])])
    long = torch.rand(70_000)
    views = {"long": long, "end": long[66_000:], "wide": long[300:].view(-1, 2), "again": long}
    return tensors | views | {"p": torch.nn.Parameter(long[:3]), "g": long[:2].requires_grad_()}


def outcome(data):
    try:
        return ivalue.load(data)
    except ivalue.Error as error:
        return type(error).__name__, str(error.args[0]).partition("near byte")[0]


@pytest.fixture
def both_ways(monkeypatch):
    monkeypatch.setattr(machine, "WORTH_COMPILING", 0)
    monkeypatch.setattr(tensor_pattern, "_SHORTEST_RUN", 1)

    def load(data):
        decoded, real = [], machine.run_tensors

        def counted(data, at, *arguments):
            has_run, after = real(data, at, *arguments)
            decoded.append((after - at) * has_run)
            return has_run, after

        with monkeypatch.context() as patch:
            patch.setattr(machine, "run_tensors", counted)
            fast = outcome(data)
            patch.setattr(machine, "run_tensors", lambda data, at, *arguments: (False, at))
            return fast, outcome(data), sum(decoded)

    return load


@pytest.mark.parametrize("save", [saved, saved_by_us])
def test_both_ways_give_the_same_tensors(both_ways, save):
    fast, plain, decoded = both_ways(data := save(tensors := varied_tensors(300)))
    assert decoded > 0.9 * len(members_of(data)["archive/data.pkl"])
    assert ivalue.diff(fast, plain) == ivalue.diff(fast, tensors) == []
    assert [each.strides for each in fast.values()] == [each.strides for each in plain.values()]
    assert fast["again"] is fast["long"]


def test_both_ways_give_the_same_tensors_in_the_legacy_format(both_ways):
    tensors = varied_tensors(300) | {"count is the code of None": torch.rand(ord("N"))}
    fast, plain, decoded = both_ways(saved(tensors, legacy=True))
    assert decoded > 30_000
    assert ivalue.diff(fast, plain) == ivalue.diff(fast, tensors) == []


@pytest.mark.parametrize("holder", [list, tuple, lambda tensors: dict(enumerate(tensors))])
def test_both_ways_give_the_same_tensors_without_names(both_ways, holder):
    shared = torch.arange(12.0)
    tensors = [shared[n % 9 :][:3] if n % 2 else torch.rand(2, n % 3 + 1) for n in range(400)]
    fast, plain, decoded = both_ways(saved(holder([*tensors, tensors[100]])))
    assert decoded > 10_000
    assert ivalue.diff(fast, plain) == []
    assert fast[400] is fast[100]
    assert np.shares_memory(fast[101], fast[119])


@pytest.mark.parametrize(  # memo indices of one byte and of four, and a memo with gaps
    ("save", "count"), [(saved, 4), (saved, 40), (saved_by_us, 4)]
)
def test_both_ways_agree_on_damaged_pickles(both_ways, save, count):
    members = members_of(save({f"r{n}": torch.rand((2, 3) * (n % 2)) for n in range(count)}))
    pickled, chance = members["archive/data.pkl"], random.Random(count)
    for at in range(len(pickled) - 110, len(pickled)):
        for byte in pickled[at] ^ 1, chance.randrange(256):
            members["archive/data.pkl"] = pickled[:at] + bytes([byte]) + pickled[at + 1 :]
            fast, plain, _ = both_ways(zipped(members))
            assert ivalue.diff(fast, plain) == [], (at, byte)


def test_memo_indices_that_start_again_overwrite_the_first(both_ways):
    members = members_of(saved({f"r{n}": torch.rand(2, 3) for n in range(40)}))
    parts = pickletools.genops(pickled := members["archive/data.pkl"])
    for code, index, at in reversed(list(parts)):
        if code.name == "LONG_BINPUT":
            pickled = pickled[:at] + b"q" + bytes([index % 256]) + pickled[at + 5 :]
    fast, plain, _ = both_ways(zipped(members | {"archive/data.pkl": pickled}))
    assert fast == plain and plain[0] == "FormatError"


def test_a_run_needs_a_memo(both_ways):
    members = members_of(saved({f"r{n}": torch.rand(2, 3) for n in range(9)}))
    pickled = members["archive/data.pkl"]
    run = pickled[pickled.index(b"((h") :]
    fast, plain, _ = both_ways(zipped(members | {"archive/data.pkl": b"\x80\x02N" + run}))
    assert fast == plain and plain[0] == "FormatError"


def test_a_run_cannot_recall_a_gap_in_the_memo(both_ways):
    members = members_of(saved_by_us({f"r{n}": torch.rand(2) for n in range(9)}))
    before, marks, after = members["archive/data.pkl"].rpartition(b"((h")
    pickled = before + marks + b"\x1f" + after[1:]  # in the place of "storage", which is not used
    fast, plain, _ = both_ways(zipped(members | {"archive/data.pkl": pickled}))
    assert fast == plain and plain[0] == "FormatError"
