"""Move 64 atoms under a TorchScript potential, without torch, and watch their energy.

    python examples/dynamics.py potential.pt

The model takes positions and pairs of neighbours, and returns the energy and the forces, which it
gets from `torch.autograd.grad`. make_potential.py saves such a model.
"""

import sys

import numpy as np

import ivalue

STEP, STEPS = 0.002, 400


def evaluate(model, positions):
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    pairs = np.array(np.triu(distances < model.cutoff, 1).nonzero())
    energy, forces = model(positions, pairs)
    return energy.item(), forces, pairs.shape[1]


model = ivalue.load(sys.argv[1])
positions = 1.15 * np.array(list(np.ndindex(4, 4, 4)), float)
velocities = np.random.default_rng(0).normal(0, 0.5, positions.shape)
potential, forces, pairs = evaluate(model, positions)
print("step  pairs  potential      total")
for step in range(STEPS + 1):
    if step % 100 == 0:
        total = potential + (velocities**2).sum() / 2
        print(f"{step:4} {pairs:6} {potential:10.4f} {total:10.4f}")
    # Velocity Verlet, with masses of 1.
    velocities += forces * STEP / 2
    positions += velocities * STEP
    potential, forces, pairs = evaluate(model, positions)
    velocities += forces * STEP / 2
