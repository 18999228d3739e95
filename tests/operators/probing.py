"""Run an operator on zeros, to check what the specialiser predicts of it."""

import warnings

import numpy as np

from ivalue.passes.layouts import Layout, arrays_in, has_layout
from ivalue.tensors.storage import address_of
from ivalue.types import model

NUMBERS = {model.INT: 0, model.FLOAT: 1.0, model.BOOL: True}


def example(value):
    if type(value) is list:
        return list(map(example, value))
    if type(value) is not Layout:
        return NUMBERS[value] if isinstance(value, model.Type) else value
    if not value.is_array:
        return value.blank().contiguous()
    if value.strides is None:  # any order may come, so take an unusual one
        value = value.dense(range(len(value.shape))[::-1])
    return value.blank()


def has(layout, result):
    if type(layout) is list:
        return len(layout) == len(result) and all(map(has, layout, result))
    if not has_layout(result) or Layout.of(result)[:2] != layout[:2]:
        return False
    return layout.strides is None or not result.size or layout.lies_like(Layout.of(result))


def false_claims(operation, arguments, predicted):
    """Return the names of the claims of a prediction that the kernel does not bear out."""
    arguments = example(list(arguments))
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            returned = operation.kernel.run(*arguments)
    except Exception:
        return ["is_checked"] * predicted.is_checked
    results = returned if len(predicted.layouts) > 1 else [returned]
    made = [it for result in results for it in arrays_in(result) if type(it) is np.ndarray]
    viewed = {
        at
        for at, argument in enumerate(arguments)
        if any(np.may_share_memory(it, source) for it in made for source in arrays_in(argument))
    }
    is_sure_view = operation.info.is_view and predicted.viewed and made and made[0].size
    is_sure_view = is_sure_view and operation.schema.name == "aten::reshape"
    claims = {
        "layouts": all(
            it is None or has(it, results[at]) for at, it in enumerate(predicted.layouts)
        ),
        "viewed": viewed <= predicted.viewed,
        "views": not (is_sure_view and predicted.layouts[0].strides is not None) or viewed,
        "is_identity": not predicted.is_identity or returned is arguments[0],
        "is_reshape": not predicted.is_reshape or address_of(returned) == address_of(arguments[0]),
    }
    return [name for name, holds in claims.items() if not holds]
