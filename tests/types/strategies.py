"""Generated types, each paired with torch's."""

import torch
from hypothesis import strategies as st

from ivalue.types import model
from ivalue.types.relations import optional, union

C = torch._C
LEAVES = [
    (model.TENSOR, C.TensorType.get()),
    (model.INT, C.IntType.get()),
    (model.FLOAT, C.FloatType.get()),
    (model.COMPLEX, C.ComplexType.get()),
    (model.BOOL, C.BoolType.get()),
    (model.STR, C.StringType.get()),
    (model.NONE, C.NoneType.get()),
    (model.SCALAR, C.NumberType.get()),
    (model.ANY, C.AnyType.get()),
    (model.DEVICE, C.DeviceObjType.get()),
    (model.STREAM, C.StreamObjType.get()),
]
KEYS = [pair for pair in LEAVES if pair[0] in (model.INT, model.STR, model.TENSOR)]


def _wrapped(ours, theirs):
    return lambda pair: (ours(pair[0]), theirs(pair[1]))


def _around(inner):
    definite = inner.filter(lambda pair: pair[0] not in (model.ANY, model.NONE, model.SCALAR))
    return st.one_of(
        inner.map(_wrapped(model.ListType, C.ListType)),
        inner.map(_wrapped(model.FutureType, C.FutureType)),
        definite.map(_wrapped(optional, C.OptionalType)),
        st.tuples(st.sampled_from(KEYS), inner).map(
            lambda kv: (model.DictType(kv[0][0], kv[1][0]), C.DictType(kv[0][1], kv[1][1]))
        ),
        st.lists(inner, max_size=3).map(
            lambda pairs: (model.TupleType(p[0] for p in pairs), C.TupleType([p[1] for p in pairs]))
        ),
    )


_UNION_MEMBERS = [pair for pair in LEAVES[:6] if pair[0] is not model.COMPLEX]
_UNIONS = st.lists(
    st.sampled_from(_UNION_MEMBERS), min_size=2, max_size=3, unique_by=lambda pair: pair[0]
).map(lambda pairs: (union(*(p[0] for p in pairs)), C.UnionType([p[1] for p in pairs])))

pairs_without_unions = st.recursive(st.sampled_from(LEAVES), _around, max_leaves=4)
pairs = st.recursive(st.sampled_from(LEAVES) | _UNIONS, _around, max_leaves=4)
