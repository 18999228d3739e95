"""Write checkpoints with DeepSpeed on the CPU: python write_with_deepspeed.py FOLDER WORLD...

Each FOLDER/WORLD/CASE has the weights of the live engine beside it, as CASE.right.pt.
"""

import os
import sys
from functools import partial
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import deepspeed
import torch
from deepspeed.comm import torch as backend
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import safe_get_full_fp32_param
from forking import on_ranks
from torch import nn

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 1}}
CASES = {
    "stage1": ({"stage": 1}, BF16),
    "stage1_bf16_optimizer": ({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2_fp32": ({"stage": 2, "round_robin_gradients": True}, {}),
    "stage2_aligned": ({"stage": 2, "parameter_alignment": True}, BF16),
    "stage3_fp32": ({"stage": 3}, {}),
    "stage3_sub_groups": ({"stage": 3, "sub_group_size": 20}, BF16),
    "stage2_elastic": ({"stage": 2, "elastic_checkpoint": True}, BF16),
    "stage3_unpersisted": ({"stage": 3, "stage3_param_persistence_threshold": 0}, BF16),
    "stage2_fp16": ({"stage": 2}, FP16),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(37, 7), nn.Linear(7, 9).requires_grad_(False)
        self.up, self.head = nn.Linear(9, 7), nn.Linear(7, 37, bias=False)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.head.weight, self.again = self.embed.weight, self.up
        self.register_buffer("table", torch.randn(3))
        self.register_buffer("count", torch.tensor(4))

    def forward(self, tokens):
        return (self.head(self.up(self.frozen(self.embed(tokens)))) * self.scale).float().mean()


def engine_of(model, zero, precision):
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim == 2) == flag]} for flag in (True, False)]
    zero = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **zero}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **precision}
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def write(root, rank, world):
    for case, (zero, precision) in CASES.items():
        torch.manual_seed(0)
        model, folder = Model(), root / str(world) / case
        engine = engine_of(model, zero, precision)
        for _ in range(2):
            engine.backward(engine(torch.tensor([rank, 20])))
            engine.step()
            engine.save_checkpoint(folder)
        right = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.requires_grad:
                right[name] = safe_get_full_fp32_param(tensor).detach().clone()
                continue
            with deepspeed.zero.GatheredParameters([tensor]):
                is_widened = tensor.is_floating_point() and not isinstance(tensor, nn.Parameter)
                right[name] = (tensor.float() if is_widened else tensor).clone()
        if rank == 0:
            torch.save(right, f"{folder}.right.pt")


def write_refused(root, rank, world):
    """A mixture of experts and a pipeline, in FOLDER/WORLD/refused."""
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}, **BF16}
    deepspeed.init_distributed("gloo")
    models = {
        "experts": MoE(4, nn.Linear(4, 4), num_experts=world, ep_size=world),
        "pipeline": deepspeed.PipelineModule([nn.Linear(4, 4) for _ in range(world)], world),
    }
    for case, model in models.items():
        groups = split_params_into_different_moe_groups_for_optimizer(
            {"params": list(model.parameters()), "name": "all"}
        )
        optimizer = torch.optim.AdamW(groups)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        engine.save_checkpoint(root / str(world) / "refused" / case)


backend.build_shm_op = lambda: None  # it would compile an extension
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slowly, on any CPU

if __name__ == "__main__":
    torch.optim.AdamW([nn.Parameter(torch.ones(1))]).step()  # imports much, so do it only once
    for size in sys.argv[2:]:
        on_ranks(int(size), partial(write, Path(sys.argv[1])))
    on_ranks(2, partial(write_refused, Path(sys.argv[1])))
