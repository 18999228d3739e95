"""Keys that are made to be slow are refused, and honest ones of every pattern are not."""

import time
from collections import Counter, OrderedDict

import pytest

import ivalue
from ivalue import LimitError, limits
from ivalue.values.keys import KeyGuard
from tests.wire.messages import message, record


def keys_along_one_path(bits, width):
    """Fill the slots that the key 0 passes in a table of `2**bits`, then ask for it often.

    A dict looks at one slot at each place, and a set at `width` neighbours.
    """
    keys, slot = [2**bits], 1
    while len(keys) < 2**bits // 2:
        keys += range(slot, slot + width)
        slot = (5 * slot + 1) % 2**bits
    return [*keys, *range(1, width), *[0] * 60_000]


@pytest.mark.parametrize("tag", ["dict", "counter", "identity_dict", "set", "frozenset"])
def test_keys_that_pass_through_the_same_slots_are_refused(tag):
    if "set" in tag:
        fields = keys_along_one_path(17, 10)
    else:
        fields = [field for key in keys_along_one_path(15, 1) for field in (key, None)]
    with limits.override(repeats=0), pytest.raises(LimitError, match="repeats"):
        ivalue.decode(message([tag, *fields]))


@pytest.mark.parametrize("wrap", [[], [["tuple", record(0)], ["tuple", record(1)]]])
def test_long_keys_that_are_equal_cannot_be_compared_for_ever(wrap):
    texts = [["value", "k" * 400_000]] * 2
    pair = ["dict", record(len(wrap)), None, record(len(wrap) + 1), None]
    with pytest.raises(LimitError, match="repeats"):
        ivalue.decode(message(*texts, *wrap, *[pair] * 20_000))


@pytest.mark.parametrize("table", [dict, OrderedDict, Counter, ivalue.IdentityDict, set])
@pytest.mark.parametrize(
    "key", [int, lambda n: n << 40, lambda n: n / 1024, lambda n: divmod(-n, 50), str]
)
def test_honest_keys_fill_a_table(table, key):
    keys, made, guard = list(map(key, range(3000))), table(), KeyGuard()
    assert guard.check_all(keys)
    guard.fill(made, keys, None if table is set else range(3000))
    assert made == (set(keys) if table is set else dict(zip(keys, range(3000), strict=True)))


class SlowKey:
    """Hashes as slowly as a Fraction does under a debugger."""

    def __hash__(self):
        end = time.perf_counter() + 20e-6
        while time.perf_counter() < end:
            pass
        return id(self) >> 4


@pytest.mark.parametrize("table", [dict, ivalue.IdentityDict, set])
def test_keys_that_are_slow_in_any_table_are_not_taken_for_a_crowd(table):
    keys, made = [SlowKey() for _ in range(2000)], table()
    with limits.override(repeats=0):
        KeyGuard(6 * len(keys)).fill(made, keys, None if table is set else keys)
    assert list(map(id, sorted(made, key=id))) == sorted(map(id, keys))
