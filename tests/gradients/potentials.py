"""Small interatomic potentials that call autograd as the deployed ones do, and atoms for them."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

CUTOFF = 4.0


def atoms(count, seed=0, dtype=torch.float32):
    """Return a shaken periodic lattice with its neighbour list."""
    random, side = np.random.default_rng(seed), math.ceil(count ** (1 / 3) - 1e-9)
    sites = np.array(list(np.ndindex(side, side, side)))[:count]
    positions, length = sites * 2.3 + random.uniform(0, 0.7, (count, 3)), side * 2.3
    edges = []
    for shift in np.array(list(np.ndindex(3, 3, 3))) - 1:
        distances = np.linalg.norm(positions + shift * length - positions[:, None], axis=-1)
        pairs = np.argwhere((distances > 0) & (distances < CUTOFF))
        edges.append(np.hstack([pairs, np.tile(shift, (len(pairs), 1))]))
    edges = np.concatenate(edges)
    edges = edges[edges[:, 0].argsort(stable=True)]
    return {
        "positions": torch.tensor(positions, dtype=dtype),
        "species": torch.tensor(random.integers(0, 3, count)),
        "edges": torch.tensor(edges[:, :2].T.copy()),
        "shifts": torch.tensor(edges[:, 2:], dtype=dtype),
        "cell": torch.eye(3, dtype=dtype) * length,
    }


def network(*widths, activation=nn.SiLU):
    pairs = pairwise(widths)
    return nn.Sequential(*[it for pair in pairs for it in (nn.Linear(*pair), activation())][:-1])


class Filters(nn.Module):
    """SchNet's continuous-filter convolution."""

    def __init__(self, width, radial):
        super().__init__()
        self.before = nn.Linear(width, width, bias=False)
        self.filters = network(radial, width, width, activation=nn.Softplus)
        self.after = network(width, width, width, activation=nn.Softplus)

    def forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        x, edges = data["scalars"], data["edges"]
        messages = self.before(x)[edges[1]] * self.filters(data["radial"]) * data["envelope"]
        data["scalars"] = x + self.after(torch.zeros_like(x).index_add_(0, edges[0], messages))
        return data


class Directions(nn.Module):
    """PaiNN's exchange of scalars and vectors."""

    def __init__(self, width, radial):
        super().__init__()
        self.width, self.filters = width, nn.Linear(radial, 3 * width)
        self.context, self.mix = network(width, width, 3 * width), nn.Linear(width, width, False)

    def forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        x, edges = data["scalars"], data["edges"]
        if "vectors" not in data:
            data["vectors"] = x.new_zeros([len(x), 3, self.width])
        weights = self.context(x)[edges[1]] * self.filters(data["radial"]) * data["envelope"]
        plain, along, kept = weights[:, None].split(self.width, -1)
        messages = along * data["directions"][..., None] + kept * data["vectors"][edges[1]]
        receivers = edges[0].view(-1, 1, 1).expand_as(messages)
        data["vectors"] = data["vectors"].scatter_add(0, receivers, messages)
        lengths = (self.mix(data["vectors"]).square().sum(1) + 1e-4).sqrt()
        data["scalars"] = x.index_add(0, edges[0], plain[:, 0]) + lengths
        return data


class Products(nn.Module):
    """The weighted tensor products of NequIP and MACE, laid out as e3nn does."""

    def __init__(self, width, radial):
        super().__init__()
        self.width, self.weights = width, network(radial, 64, 3 * width)
        self.up, self.down = nn.Linear(width, 4 * width), network(9 * width, width, width)
        self.register_buffer("coupling", torch.randn(3, 3, 5))

    def forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        x, edges, harmonics = data["scalars"], data["edges"], data["directions"]
        sent = self.up(x)[edges[1]]
        scalars, vectors = sent[:, : self.width], sent[:, self.width :].reshape(-1, self.width, 3)
        weights = (self.weights(data["radial"]) * data["envelope"]).reshape(-1, 3, self.width)
        pairs = torch.einsum("zui,zj->zuij", vectors, harmonics)
        paths = [
            torch.einsum("zu,zui,zi->zu", weights[:, 0], vectors, harmonics),
            torch.einsum("zu,zj->zuj", weights[:, 1] * scalars, harmonics),
            torch.einsum("zuk,zu->zuk", torch.tensordot(pairs, self.coupling), weights[:, 2]),
        ]
        messages = torch.cat([it.flatten(1) for it in paths], 1)
        summed = messages.new_zeros([len(x), messages.shape[1]])
        summed.scatter_add_(0, edges[0].unsqueeze(-1).expand_as(messages), messages)
        data["scalars"] = x + self.down(summed / 20)
        return data


class Potential(nn.Module):
    """Gets its forces from the positions, and its stress from a strain of them and of the cell."""

    def __init__(self, layer, width=8, depth=2, radial=8):
        super().__init__()
        self.embedding = nn.Embedding(3, width)
        self.layers = nn.ModuleList(layer(width, radial) for _ in range(depth))
        self.readouts = nn.ModuleList(network(width, width, 1, activation=nn.CELU) for _ in "HCO")
        self.register_buffer("frequencies", torch.arange(1, radial + 1) * math.pi / CUTOFF)
        self.cutoff = CUTOFF

    def forward(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        data = given.copy()
        positions = data["positions"].requires_grad_()
        strain = torch.zeros([3, 3], dtype=positions.dtype).requires_grad_()
        stretch = torch.eye(3, dtype=positions.dtype) + (strain + strain.t()) / 2
        moved, cell, edges = positions @ stretch, data["cell"] @ stretch, data["edges"]
        vectors = moved[edges[1]] - moved[edges[0]] + data["shifts"] @ cell
        lengths = vectors.norm(2, 1, True)
        data["directions"] = vectors / lengths
        data["radial"] = torch.sin(self.frequencies * lengths) / lengths
        data["envelope"] = (torch.cos(lengths * math.pi / self.cutoff) + 1) * (
            lengths < self.cutoff
        )
        data["scalars"] = self.embedding(data["species"])
        for layer in self.layers:
            data = layer(data)
        energies = positions.new_zeros(len(positions))
        for species, readout in enumerate(self.readouts):  # as ANI does
            chosen = (data["species"] == species).nonzero().flatten()
            if len(chosen) > 0:
                energies.index_add_(0, chosen, readout(data["scalars"][chosen]).squeeze(-1))
        energy = energies.sum()
        slope, virial = torch.autograd.grad([energy], [positions, strain], allow_unused=True)
        assert slope is not None and virial is not None
        return {"energy": energy, "forces": -slope, "stress": virial / cell.det().abs()}


LAYERS = {"SchNet": Filters, "PaiNN": Directions, "NequIP": Products}
