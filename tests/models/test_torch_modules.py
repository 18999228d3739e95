"""Each layer of `torch.nn`, scripted, on the inputs with which torch tests it."""

import io
import warnings

import torch

from tests.models.comparing import archive, assert_runs_like_torch


def scripted_cases(info):
    """Yield the first and the last of the cases that torch itself can script and run."""
    cases = info.module_inputs_func(info, "cpu", torch.float32, False, False)
    cases = [case for case in cases if case.forward_input and not case.forward_input.kwargs]
    for case in cases[:1] + cases[1:][-1:]:
        options, arguments = case.constructor_input, case.forward_input.args
        try:
            data = archive(info.module_cls(*options.args, **options.kwargs).eval())
            with torch.inference_mode():
                torch.jit.load(io.BytesIO(data))(*arguments)
        except Exception:
            continue
        yield data, arguments


def test_every_scriptable_layer(subtests):
    from torch.testing._internal.common_modules import module_db

    torch.manual_seed(0)
    count = 0
    with warnings.catch_warnings(action="ignore"):
        for info in module_db:
            for data, arguments in scripted_cases(info):
                with subtests.test(info.name):
                    assert_runs_like_torch(data, [arguments] * 4)
                count += 1
    assert count > 150
