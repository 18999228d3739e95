"""A reusable encoder and decoder give what `encode` and `decode` give, whatever came before."""

import random
import weakref
from collections import OrderedDict

import numpy as np
import pytest

import ivalue
from ivalue import limits
from ivalue.tensors.info import TensorInfo, set_tensor_info
from ivalue.wire import Decoder, Encoder
from tests.wire.samples import assert_same, samples

torch = pytest.importorskip("torch")


def trained(value):
    encoder = Encoder()
    for _ in range(8):
        encoder.encode(value)
    return encoder


def outcome(function, argument, show):
    try:
        return show(function(argument))
    except ivalue.Error as error:
        return type(error), str(error)


def as_bytes(frames):
    return list(map(bytes, frames))


def with_info(tensor):
    set_tensor_info(tensor, TensorInfo(is_wrapped_number=True))
    return tensor


def with_attribute(tensor):
    tensor.note = 1
    return tensor


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def leaf_makers():
    """Leaves that are easily taken for one another. Some share memory, or are one object."""
    array, tensor, items = np.ones((3, 2), np.float32), torch.rand(3, 2), [1]
    large, text = torch.rand(3, 9000), "x" * 2000
    arrays = [
        *(lambda: np.float32(np.random.rand(2, 2)), lambda: np.ones((2, 2), np.int32)),
        *(lambda: array[:2], lambda: array[1:], lambda: array, lambda: array[::-1][:2]),
        *(lambda: np.eye(2, 2, 1, np.float32).T, lambda: np.ones((2, 2), ">f4")),
        *(lambda: with_info(array[:2].copy()), lambda: tensor.numpy()[:2]),
        *(lambda: np.ma.masked_equal(array[:2], 1), lambda: np.ones(0, np.float32)),
    ]
    tensors = [
        *(lambda: torch.rand(2, 2), lambda: torch.rand(2, 2).T, lambda: torch.rand(4)),
        *(lambda: tensor[:2], lambda: tensor[1:], lambda: tensor, lambda: torch.rand(0)),
        *(lambda: torch.rand(2, 2).requires_grad_(), lambda: torch.rand(2, 2).to_sparse()),
        *(lambda: torch.rand(2, 2)._neg_view(), lambda: torch.rand(2, 2).bfloat16()),
        *(lambda: torch.rand(2, 2, device="meta"), lambda: with_info(torch.rand(2, 2))),
        *(lambda: with_attribute(torch.rand(2, 2)), lambda: freed(torch.rand(2, 2))),
        *(lambda: torch.rand(0).to_sparse(), lambda: torch.rand(1).expand(2, 2)),
    ]
    complexes = [lambda: torch.rand(2) * 1j, lambda: (torch.rand(2) * 1j).conj()]
    larges = [
        lambda: large[:2],
        lambda: large[1:],
        large[:2].clone,
        lambda: large[0, :4],
        large[:1].clone,
    ]
    constants = [
        [None, True, 1, -0.0, 1 << 63, 1 << 70, np.float64(1), 2j, ()],
        ["a", "é", "\ud800", text, b"a", b"a" * 2000, np.str_("a"), bytearray(b"a")],
        [items, [], [1, 2.0], [1, "a"], [1 << 70], [items], (1,), {1}, print],
        [{"a": 1}, {"b": 1}, {np.str_("a"): 1}, {1: 1}, {}, OrderedDict(a=1), ivalue.Cell(1)],
    ]
    families = [[lambda each=each: each for each in family] for family in constants]
    return [arrays, arrays, tensors, tensors, complexes, larges, *families]


def assemble(leaves):
    a, b, c, d = (make() for make in leaves)
    return "call", [a, (b,)], {"c": c, "more": OrderedDict(d=d)}


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_is_written_and_read_as_its_messages_are(seed):
    chance, families, matches = random.Random(seed), leaf_makers(), 0
    for _ in range(60):
        kinds = chance.choices(chance.sample(families, 2), k=4)
        usual = [chance.choice(kind[: chance.choice([1, 3, 20])]) for kind in kinds]
        try:
            encoder, decoder = trained(assemble(usual)), Decoder()
        except ivalue.UnsupportedValueError:
            continue
        for _ in range(15):
            leaves, at = usual.copy(), chance.randrange(4)
            for place in {at, chance.choice([at, at - 1])}:
                leaves[place] = chance.choice([usual[place], chance.choice(kinds[place])])
            value = assemble(leaves)
            matches += any(plan.frames(value, True) for plan in encoder._plans)
            ours = outcome(encoder.encode, value, as_bytes)
            expected = outcome(ivalue.encode, value, as_bytes)
            if type(expected) is tuple:
                assert ours == expected
            else:  # records may differ in order; to write the values again shows their sharing
                assert ivalue.dumps(decoder.decode(ours)) == ivalue.dumps(ivalue.decode(expected))
    assert matches > 100


def test_every_sort_of_value_is_written_as_usual():
    for value in samples().values():
        assert as_bytes(trained(value).encode(value)) == as_bytes(ivalue.encode(value))


def test_a_tensor_may_change_its_size():
    for zeros in np.zeros, torch.zeros:
        for first in 3, 20_000:
            encoder = trained([zeros(first) + 1])
            for shape in (), (0,), (5,), (2, 3), (30_000,), (200, 200):
                value = [zeros(shape) + 2]
                assert as_bytes(encoder.encode(value)) == as_bytes(ivalue.encode(value))


def test_a_wide_integer_leaves_no_gap_among_later_records():
    value = ([1], (2,)), [3]
    assert ivalue.decode(trained((([1], (2,)), [1 << 70])).encode(value)) == value


def test_a_plan_keeps_no_tensor_and_obeys_a_later_limit():
    value = [[[[torch.ones(2)]]]]
    encoder, tensor = trained(value), weakref.ref(value[0][0][0][0])
    with limits.override(depth=1), pytest.raises(ivalue.LimitError):
        encoder.encode(value)
    del value
    assert encoder._plans
    assert tensor() is None


def test_a_decoder_finds_the_same_damage():
    value = "add", [np.ones(3), np.ones((2, 2), np.int8)], {"alpha": 2}
    header, pool = ivalue.encode(value)
    damaged = [[header], [header, pool[:-1]], [header, pool, pool], [header + b"0", pool]]
    for at in range(len(header)):
        damaged.append([header[:at], pool])
        for bit in 1, 128:
            damaged.append([header[:at] + bytes([header[at] ^ bit]) + header[at + 1 :], pool])
    decoder = Decoder()
    for frames in damaged:
        assert_same(decoder.decode([header, pool]), value)
        assert outcome(decoder.decode, frames, repr) == outcome(ivalue.decode, frames, repr)
    with limits.override(header_bytes=20), pytest.raises(ivalue.LimitError):
        decoder.decode([header, pool])


def test_a_decoder_applies_its_options_to_each_message():
    decoder = Decoder(tensors="numpy", expect="List[Tensor]")
    for _ in range(2):
        assert type(decoder.decode(ivalue.encode([torch.ones(2)]))[0]) is np.ndarray
    with pytest.raises(ivalue.WireError, match="expected Tensor"):
        decoder.decode(ivalue.encode([torch.ones(2), 1]))
