"""Typed values, beside the nearest thing that torch offers from Python."""

import copy
import itertools
import pickle
from functools import partial

import numpy as np
import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.utils._pytree import tree_map

import ivalue
from benchmarks import harness
from ivalue import IValue

INFER = "torch._C._jit_try_infer_type"
PARSE = "torch._C.parse_schema"


def compare(*row):
    return harness.compare(*row, budget=0.14)


def scripted(parameters, result):
    """A script function, whose call converts its arguments to IValues and its result back."""
    return torch.jit.CompilationUnit(f"def f({parameters}):\n    return {result}\n").f


def conversions(weights):
    infer = torch._C._jit_try_infer_type
    cases = {
        "an int": (3, "int"),
        "a torch tensor": (torch.ones(4), "Tensor"),
        "a small tuple": ((1, 2.0, [3, 4]), "Tuple[int, float, List[int]]"),
        "100,000 ints": (list(range(100_000)), "List[int]"),
        "a dict of 1,000 torch tensors": (weights, "Dict[str, Tensor]"),
        "1,000 pairs": ([(at, "x") for at in range(1000)], "List[Tuple[int, str]]"),
        "1,000 rows of 5 floats": ([[at / 2] * 5 for at in range(1000)], "List[List[float]]"),
    }
    for name, (value, text) in cases.items():
        wanted, through = ivalue.parse_type(text), scripted(f"x: {text}", "x")
        yield compare(
            f"`IValue(x)`, {name}", lambda v=value: IValue(v), INFER, lambda v=value: infer(v)
        )
        yield compare(
            f"`IValue(x, type)`, {name}",
            lambda v=value, t=wanted: IValue(v, t),
            "a script function that returns `x`",
            lambda v=value, f=through: f(v),
        )


def types():
    def in_torch(text):
        return torch._C.parse_schema(f"a::f({text} x) -> ()")

    text, numbers = "Dict(str, (Tensor?, int[]))", itertools.count()
    yield compare(
        "`parse_type`, repeated", lambda: ivalue.parse_type(text), PARSE, lambda: in_torch(text)
    )
    yield compare(
        "`parse_type`, new text",
        lambda: ivalue.parse_type(f"{text} #{next(numbers)}"),
        PARSE,
        lambda: in_torch(f"{text} #{next(numbers)}\n"),
    )
    ours, theirs = ivalue.parse_type(text), in_torch(text).arguments[0].type
    our_base, their_base = ivalue.types.optional(ours), torch._C.OptionalType(theirs)
    yield compare("`str` of a type, repeated", lambda: str(ours), "torch", lambda: str(theirs))
    yield compare(
        "`is_subtype_of`, repeated",
        lambda: ours.is_subtype_of(our_base),
        "isSubtypeOf",
        lambda: theirs.isSubtypeOf(their_base),
    )


def comparisons():
    for name, text, make in [
        ("ints", "int", lambda: 3),
        ("lists of 10,000 ints", "List[int]", lambda: list(range(10_000))),
    ]:
        pair, equal = (make(), make()), scripted(f"x: {text}, y: {text}", "x == y")
        yield compare(
            f"`==` of two {name}",
            lambda boxes=tuple(map(IValue, pair)): boxes[0] == boxes[1],  # noqa: B008
            "a script function",
            lambda pair=pair, equal=equal: equal(*pair),
        )
    triple = 1, 2.0, "a"
    box, hashed = IValue(triple), scripted("x: Tuple[int, float, str]", "hash(x)")
    yield compare(
        "`hash` of a small tuple", lambda: hash(box), "a script function", lambda: hashed(triple)
    )
    whole = torch.ones(4)
    yield alias_row("a torch tensor and its view", whole, whole[1:])
    yield alias_row("unrelated torch tensors", whole, whole.clone())


def alias_row(case, first, second):
    left, right = IValue(first), IValue(second)
    return compare(
        f"`is_alias_of`, {case}",
        lambda: left.is_alias_of(right),
        "torch._C._is_alias_of",
        lambda: torch._C._is_alias_of(first, second),
        0.5,
    )


def copies(weights):
    arrays = {name: np.ones(4, np.float32) for name in weights}
    for kind, value in ("arrays", arrays), ("torch tensors", weights):
        yield compare(
            f"deep copy of an IValue, 1,000 {kind}",
            lambda box=IValue(value): copy.deepcopy(box),  # noqa: B008
            "copy.deepcopy, torch tensors",
            lambda: copy.deepcopy(weights),
        )
    for kind, value in ("arrays", arrays), ("torch tensors", weights):
        some = dict(itertools.islice(value.items(), 100))
        yield compare(
            f"pickle and unpickle an IValue, 100 {kind}",
            lambda box=IValue(some): pickle.loads(pickle.dumps(box, 5)),  # noqa: B008
            "pickle of the bare dict",
            lambda some=some: pickle.loads(pickle.dumps(some, 5)),
        )


def trees(weights, scratch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    for name, network in {
        "model of 500 layers": torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(500))),
        "transformer of 24 blocks": torch.nn.TransformerEncoder(layer, 24),
    }.items():
        torch.save(network, scratch / "network.pt")
        yield compare(
            f"`state_dict` of a pickled {name}",
            partial(ivalue.state_dict, ivalue.load(scratch / "network.pt")),
            "Module.state_dict",
            network.state_dict,
        )
    checkpoint = {name: {"mean": weight, "step": 3} for name, weight in weights.items()}
    for name, value in ("a dict of 1,000 tensors", weights), ("1,000 dicts", checkpoint):
        yield compare(
            f"`state_dict` of {name}",
            partial(ivalue.state_dict, value),
            "torch's flatten_state_dict",
            partial(flatten_state_dict, value),
        )
    yield compare(
        "`to_plain` of 1,000 dicts",
        lambda: ivalue.to_plain(checkpoint),
        "torch's tree_map",
        lambda: tree_map(lambda leaf: leaf, checkpoint),
    )


def run(scratch):
    weights = {f"layer{at}.weight": torch.ones(4) for at in range(1000)}
    yield from conversions(weights)
    yield from types()
    yield from comparisons()
    yield from copies(weights)
    yield from trees(weights, scratch)
