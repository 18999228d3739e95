"""Save a Lennard-Jones potential as TorchScript, for dynamics.py. This needs torch.

python examples/make_potential.py potential.pt
"""

import sys

import torch


class LennardJones(torch.nn.Module):
    def __init__(self, cutoff=2.5):
        super().__init__()
        self.cutoff = cutoff

    def forward(self, positions: torch.Tensor, pairs: torch.Tensor):
        positions.requires_grad_()
        distances = (positions[pairs[0]] - positions[pairs[1]]).norm(2, 1)
        fading = (1 - (distances / self.cutoff) ** 4).clamp(min=0) ** 2
        energy = (4 * (distances**-12 - distances**-6) * fading).sum()
        slope = torch.autograd.grad([energy], [positions])[0]
        assert slope is not None
        return energy, -slope


torch.jit.script(LennardJones()).save(sys.argv[1])
