"""Bind and run the sample inputs of torch's own operator tests, with torch as the judge.

IVALUE_ALL_SAMPLES=1 takes every sample in several dtypes; otherwise a few of each operator.
"""

import itertools
import os

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

import ivalue
from ivalue.calls.registry import schemas_of
from ivalue.operators.schema_table import binding_owner
from ivalue.operators.schemas import choose_overload

TAKES_ALL = bool(os.environ.get("IVALUE_ALL_SAMPLES"))
DTYPES = [torch.float32, *[torch.int64, torch.bool, torch.complex64] * TAKES_ALL]
UNINITIALISED = ("empty", "resize")

pytestmark = pytest.mark.filterwarnings("ignore")


def aten_names(info):
    name = info.aten_name or info.name.removeprefix("nn.functional.").replace(".", "_")
    return [each for each in (name, name + "_") if schemas_of(f"aten::{each}")]


def samples(info):
    for dtype in [each for each in DTYPES if each in info.supported_dtypes("cpu")]:
        for sample in itertools.islice(info.sample_inputs("cpu", dtype), None if TAKES_ALL else 3):
            yield (sample.input, *sample.args), sample.kwargs


def outcome(function, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    torch.default_generator.manual_seed(0)
    try:
        return function(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        return error


def torch_overload(name, args, kwargs):
    try:
        return torch._C._jit_resolve_packet(f"aten::{name}", *args, **kwargs)
    except RuntimeError:
        return None


def our_schema(name, args, kwargs):
    try:
        return choose_overload(schemas_of(f"aten::{name}"), args, kwargs)[0]
    except ivalue.BindError:
        return None


def binds(schema, args, kwargs):
    try:
        schema.bind(*args, **kwargs)
    except ivalue.BindError:
        return False
    return torch._C._check_schema_allow_fake_script_object(
        torch._C.parse_schema(str(schema)), *args, **kwargs
    )


def spelled_out(schema, args, kwargs):
    """Repeat a bare number for `SymInt[N]`, which torch does only for `int[N]`."""

    def spell(argument, value):
        is_bare = type(value) is int and argument.num_elements > 0
        return [value] * argument.num_elements if is_bare else value

    by_name = {argument.name: argument for argument in schema.arguments}
    named = {name: spell(by_name[name], value) for name, value in kwargs.items()}
    return tuple(map(spell, schema.arguments, args)), named


def assert_same_outcome(ours, args, kwargs, expected):
    for _ in range(3):  # the third call runs compiled code
        got = outcome(ours, args, {"tensors": "torch"} | kwargs)
        if isinstance(expected, Exception):
            assert isinstance(got, ivalue.Error), (ours, args, kwargs, expected)
        elif not any(word in repr(ours) for word in UNINITIALISED):
            assert type(got) is type(expected), (ours, args, kwargs, got)
            torch.testing.assert_close(got, expected, equal_nan=True, msg=f"{ours} differs")


@pytest.mark.parametrize("info", list(filter(aten_names, op_db)), ids=lambda info: info.full_name)
def test_samples_bind_and_run_as_in_torch(info):
    for (args, kwargs), name in itertools.product(samples(info), aten_names(info)):
        schema = our_schema(name, args, kwargs)
        if schema is None:
            assert torch_overload(name, args, kwargs) is None, (name, args, kwargs)
            continue
        spelled = spelled_out(schema, args, kwargs)
        assert torch_overload(name, *spelled) == (schema.overload_name or "default"), spelled
        ours, theirs = getattr(ivalue.ops.aten, name), getattr(torch.ops.aten, name)
        assert_same_outcome(ours, args, kwargs, outcome(theirs, *spelled))
        # Compiled graphs name overloads that resolution would pass over.
        for other in schemas_of(f"aten::{name}"):
            overload = other.overload_name or "default"
            if other is not schema and binding_owner(other.full_name) and binds(other, *spelled):
                expected = outcome(getattr(theirs, overload), *spelled)
                assert_same_outcome(getattr(ours, overload), *spelled, expected)
