"""Every kernel on the inputs of torch's op_db: a thin sample, or all with IVALUE_ALL_SAMPLES=1."""

import os
import zlib

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")
from tests.kernels import op_db

SHARDS = 8


def thin_dtypes(op):
    """Return float32, one narrow float and one other dtype, varying from entry to entry."""
    turn = zlib.crc32(op.full_name.encode())
    others = [name for name in op_db.DTYPES if name not in ("float32", "float16", "bfloat16")]
    return "float32", ("float16", "bfloat16")[turn % 2], others[turn // 2 % len(others)]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_kernels_do_what_torch_does(shard):
    failures, calls = [], 0
    for op in op_db.entries()[shard::SHARDS]:
        is_full = os.environ.get("IVALUE_ALL_SAMPLES")
        mirror = op_db.run_entry(op) if is_full else op_db.run_entry(op, thin_dtypes(op), samples=6)
        failures += op_db.unexplained(mirror.failures)
        calls += len(mirror.outcomes)
    assert calls > 500
    assert not failures, "\n".join(map(str, failures[:10]))
