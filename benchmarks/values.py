"""Typed values, beside the nearest thing that torch offers from Python."""

import copy

import numpy as np
import torch

import ivalue
from benchmarks.harness import compare
from ivalue import IValue

INFER = "torch._C._jit_try_infer_type"


def identity_of(annotation):
    """A script function whose call converts its argument to an IValue and back."""
    return torch.jit.CompilationUnit(f"def f(x: {annotation}):\n    return x\n").f


def run(scratch):
    infer = torch._C._jit_try_infer_type
    weights = {f"layer{at}.weight": torch.ones(4) for at in range(1000)}
    cases = {
        "an int": (3, "int"),
        "a torch tensor": (torch.ones(4), "Tensor"),
        "a small tuple": ((1, 2.0, [3, 4]), "Tuple[int, float, List[int]]"),
        "100,000 ints": (list(range(100_000)), "List[int]"),
        "a dict of 1,000 torch tensors": (weights, "Dict[str, Tensor]"),
        "1,000 pairs": ([(at, "x") for at in range(1000)], "List[Tuple[int, str]]"),
    }
    for name, (value, text) in cases.items():
        wanted, through = ivalue.parse_type(text), identity_of(text)
        yield compare(
            f"`IValue(x)`, {name}", lambda v=value: IValue(v), INFER, lambda v=value: infer(v)
        )
        yield compare(
            f"`IValue(x, type)`, {name}",
            lambda v=value, t=wanted: IValue(v, t),
            "a script function that returns `x`",
            lambda v=value, f=through: f(v),
        )
    text = "Dict(str, (Tensor?, int[]))"
    yield compare(
        "`parse_type`, repeated",
        lambda: ivalue.parse_type(text),
        "torch._C.parse_schema",
        lambda: torch._C.parse_schema(f"a::f({text} x) -> ()"),
    )
    arrays = {name: np.ones(4, np.float32) for name in weights}
    for kind, value in ("arrays", arrays), ("torch tensors", weights):
        yield compare(
            f"deep copy of an IValue, 1,000 {kind}",
            lambda box=IValue(value): copy.deepcopy(box),  # noqa: B008
            "copy.deepcopy, torch tensors",
            lambda: copy.deepcopy(weights),
        )
    network = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(500)))
    torch.save(network, scratch / "network.pt")
    loaded = ivalue.load(scratch / "network.pt")
    yield compare(
        "`state_dict` of a pickled model of 500 layers",
        lambda: ivalue.state_dict(loaded),
        "Module.state_dict",
        network.state_dict,
    )
