"""Each record against torch and our kernel, on op_db. IVALUE_ALL_SAMPLES=1 takes more samples."""

import os
import zlib
from dataclasses import replace
from functools import partial

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")
import torch
from torch.utils._pytree import tree_map

import ivalue
from ivalue.calls.registry import find_schema
from ivalue.kernels.catalog import families
from ivalue.operators import costs, strides
from ivalue.operators.op_info import op_info
from ivalue.operators.records import BUILTIN_RECORDS, RECORDS
from ivalue.operators.rules.lookup import find_rule
from ivalue.operators.schema_table import table_schemas
from tests.kernels import op_db
from tests.operators import auditor as auditing_module
from tests.operators.auditor import Auditor, auditing, permuted

SHARDS = 4
IS_FULL = bool(os.environ.get("IVALUE_ALL_SAMPLES"))


def report(auditor):
    return "\n".join(f"{key} x{len(calls)} {calls[0]}" for key, calls in auditor.faults.items())


def audit(op, auditor):
    dtypes = [
        it for it in (torch.float32, torch.int64, torch.complex64) if op.supports_dtype(it, "cpu")
    ]
    for dtype in dtypes[: 2 if IS_FULL else 1]:
        samples = op_db.spread(op.sample_inputs_func(op, "cpu", dtype, False), 30 if IS_FULL else 6)
        for at, sample in enumerate(samples, zlib.crc32(op.full_name.encode())):
            others = [tree_map(partial(permuted, turn=turn), sample.input) for turn in (0, 1)]
            with auditing(auditor):
                for first in (sample.input, *(others if IS_FULL else [others[at % 2]])):
                    op_db.attempt(op.op, sample, first)
                if op.inplace_variant and isinstance(sample.input, torch.Tensor) and at % 3 == 0:
                    op_db.attempt(op.inplace_variant, sample, sample.input.clone())


@pytest.mark.parametrize("shard", range(SHARDS))
def test_records_say_what_torch_and_the_kernels_do(shard):
    auditor = Auditor()
    torch.manual_seed(0)
    for op in op_db.entries()[shard::SHARDS]:
        audit(op, auditor)
    assert len(auditor.seen) > 150
    assert not auditor.faults, report(auditor)


def test_records_of_what_op_db_lacks():
    nn, aten, x = torch.nn, torch.ops.aten, torch.rand(2, 3, 4)
    layers = [
        *(
            cls(4, 5, batch_first=flag)
            for cls in (nn.LSTM, nn.GRU, nn.RNN)
            for flag in (False, True)
        ),
        nn.RNN(4, 5, nonlinearity="relu"),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
        lambda x, attend=nn.MultiheadAttention(4, 2, batch_first=True).eval(): attend(x, x, x),  # noqa: B008
        lambda x: nn.functional.scaled_dot_product_attention(x, x[:1], x[:1, :, :2]),
        nn.BatchNorm1d(3).eval(),
        nn.BatchNorm1d(3),
        nn.InstanceNorm1d(3, track_running_stats=True),
    ]
    cells = [nn.LSTMCell(4, 5), nn.GRUCell(4, 5), nn.RNNCell(4, 5), nn.RNNCell(4, 5, True, "relu")]
    unary = "_cast_Float _cast_Long data alias detach size dim numel stride numpy_T lift_fresh"
    equations = "bij,bkj->bik bij,bkj->kib bij,bkj->bki bij,bij->jib ...j,...j bij->ji bij->jb"
    with auditing(auditor := Auditor()):
        for given in x, permuted(x, 0), permuted(x, 1):
            for layer in layers:
                layer(given)
            for cell in cells:
                cell(given[0])
            for name in unary.split():
                getattr(aten, name)(given)
            for equation in equations.split():
                aten.einsum(equation, [given, x][: 1 + equation.count(",")])
            aten.einsum("bij,bkj,bkl->lbi", [given, x, x])
            aten.type_as(given, x), aten._unsafe_view(x, [-1])
            aten._no_grad_embedding_renorm_(x[0] + 1, torch.tensor([0]), 0.5, 2.0)
    assert {"aten::lstm.input", "aten::gru_cell", "aten::einsum"} <= auditor.seen
    assert not auditor.faults, report(auditor)


@pytest.mark.parametrize("shape", [(2, 16, 48, 48), (24, 64, 7, 7)])
def test_kernels_lay_large_results_out_as_their_records_say(shape):
    """Op_db's samples are too small for the ways that kernels take on large tensors."""
    x, functional = torch.rand(shape), torch.nn.functional
    calls = [
        *(functional.gelu, functional.silu, functional.elu, torch.sigmoid, torch.erf, torch.clone),
        *(partial(it, dim=dim) for it in (torch.sum, torch.var, torch.softmax) for dim in (1, 3)),
        *(partial(it, dim=dim) for it in (torch.max, torch.cumsum, torch.sort) for dim in (1, 3)),
        *(partial(it, kernel_size=2) for it in (functional.max_pool2d, functional.avg_pool2d)),
        *(
            partial(functional.interpolate, scale_factor=2, mode=it)
            for it in ("nearest", "bilinear")
        ),
        partial(functional.adaptive_avg_pool2d, output_size=3),
        partial(functional.pad, pad=(1, 1, 2, 2), mode="reflect"),
        lambda it: (it * x, it.long(), torch.cat([it, it], 1), it.reshape(-1, shape[1])),
    ]
    with auditing(auditor := Auditor()):
        for given in x, permuted(x, 1):
            for call in calls:
                call(given)
    assert not auditor.faults, report(auditor)


@pytest.mark.parametrize(
    "name, lie, kind",
    [
        ("broadcast_tensors", {"aliases": ()}, "torch aliases"),
        ("add_.Tensor", {"writes": ()}, "kernel writes"),
        ("nonzero", {"is_static": True}, "layout depends on data"),
        ("index_select", {"can_fail": False}, "fails on data"),
        ("add.Tensor", {"strides": strides.contiguous}, "strides"),
        ("add.Tensor", {"kernel_strides": strides.contiguous}, "layouts"),
        ("add.Tensor", {"cost": costs.free}, "cost"),
    ],
)
def test_the_audit_finds_a_wrong_record(monkeypatch, name, lie, kind):
    monkeypatch.setattr(auditing_module, "op_info", lambda it: replace(op_info(it), **lie))
    x, index = torch.rand(2, 3).t(), torch.tensor([1])
    with auditing(auditor := Auditor()):
        torch.broadcast_tensors(x, x), x + x, x.add_(x), x.nonzero(), x.index_select(0, index)
    assert (f"aten::{name}", kind) in auditor.faults


def test_every_kernel_has_a_record_and_every_record_an_operator():
    assert [name for name in families() if not op_info(find_schema(name)).has_record] == []
    names = (*RECORDS, *BUILTIN_RECORDS)
    assert [name for name in names if not (table_schemas(name) or find_schema(name))] == []


def test_every_forward_operator_of_core_aten_has_a_rule():
    names = [it for it in torch._C._dispatch_get_all_op_names() if it.startswith("aten::")]
    missing = []
    for name in names:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if torch.Tag.core in operator.tags and "backward" not in name:
            schema = find_schema(name)
            gives_tensor = any("Tensor" in str(it.type) for it in schema.returns)
            missing += [name] * (gives_tensor and find_rule(schema, False) is None)
    assert missing == []


def test_an_operator_without_a_record_may_alias_write_and_fail():
    for schema in (
        ivalue.parse_schema("mine::f(Tensor x, int n, Tensor[] more) -> Tensor"),
        find_schema("aten::batch_norm_update_stats"),
    ):
        info = op_info(schema)
        assert {0, 2} <= set(info.writes) & set(info.aliases)
        assert info.can_fail and not (info.is_pure or info.is_static or info.gives_new_tensors)
