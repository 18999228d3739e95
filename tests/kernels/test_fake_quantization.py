"""Models that were trained for quantization, and saved before they were converted."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import qat

import ivalue
from tests.models.comparing import assert_runs_like_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
ON, OFF = torch.tensor([1]), torch.tensor([0])


def fresh_state(count):
    low = torch.full((count,), torch.inf)
    return [low, -low, torch.ones(count), torch.zeros(count, dtype=torch.int32)]


def assert_steps_like_torch(state, steps, *options):
    ours = [tensor.clone().numpy().copy() for tensor in state]
    for step in steps:
        expected = torch.fused_moving_avg_obs_fake_quant(*step, *state, 0.25, *options)
        arrays = [tensor.numpy() for tensor in step]
        got = ivalue.ops.aten.fused_moving_avg_obs_fake_quant(*arrays, *ours, 0.25, *options)
        for our, their in zip([*ours, got], [*state, expected], strict=True):
            np.testing.assert_allclose(our, their, rtol=1e-6, strict=True)


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("bounds", [(0, 255), (0, 127), (-128, 127), (-127, 127), (0, 15)])
def test_observers_follow_torch_step_by_step(bounds, is_symmetric):
    torch.manual_seed(0)
    x = torch.randn(60, 2, 5) * torch.logspace(-8, 8, 60)[:, None, None]
    x = torch.cat([x, x.abs(), -x.abs(), x * 0, x.sign(), x[30:].clamp(-3, 3)])
    steps = [(x, ON, OFF), (x, OFF, ON), (x * 3, ON, ON), (-x, OFF, OFF), (x[:0], ON, ON)]
    assert_steps_like_torch(fresh_state(len(x)), steps, *bounds, 0, True, is_symmetric)
    empty = [tensor[:0].clone() for tensor in fresh_state(1)]
    assert_steps_like_torch(empty, steps[2:], *bounds, 0, True, is_symmetric)
    for row in x[::7]:
        state, steps = fresh_state(1), [(row, OFF, ON), (row, ON, ON), (row.T + 1, ON, ON)]
        state[:2] = state[0][0], state[1][0]
        assert_steps_like_torch(state, steps, *bounds, -1, False, is_symmetric)


def test_state_of_another_size_is_refused():
    arrays = [tensor.numpy() for tensor in (torch.ones(3, 2), ON, ON, *fresh_state(2))]
    with pytest.raises(ivalue.OperatorError, match="of size 3"):
        ivalue.ops.aten.fused_moving_avg_obs_fake_quant(*arrays, 0.1, 0, 255, 0, True)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("observes", [False, True])
def test_an_unconverted_model_runs_like_torch(is_traced, observes):
    torch.manual_seed(0)
    config = quantization.get_default_qat_qconfig("x86")
    model = nn.Sequential(
        *(config.activation(), qat.Conv2d(2, 4, 3, qconfig=config), nn.ReLU(), nn.Flatten()),
        *(config.activation(), qat.Linear(16, 3, qconfig=config), config.activation()),
    ).eval()
    first, *others = torch.randn(6, 2, 2, 4, 4)
    model(first)
    if not observes:
        model.apply(quantization.disable_observer)
    script = (
        torch.jit.trace(model, first, check_trace=False) if is_traced else torch.jit.script(model)
    )
    torch.jit.save(script, file := io.BytesIO())
    assert_runs_like_torch(file.getvalue(), [(x,) for x in others])
