"""Train a tiny classifier for a moment, and write checkpoint.pt beside this script.

Like many real checkpoints it holds a Namespace, a path, a NumPy scalar and an instance of the
training script's own class, so `torch.load` refuses it by default.
"""

import argparse
from pathlib import Path, PurePosixPath

import numpy as np
import torch


class EarlyStopping:
    def __init__(self, patience):
        self.patience, self.bad_epochs = patience, 0


def train(options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(2, options.width),
        torch.nn.ReLU(),
        torch.nn.Linear(options.width, 2, bias=False),
    )
    optimizer = torch.optim.SGD(model.parameters(), options.lr, momentum=0.9)
    points = torch.randn(256, 2)
    labels = (points.prod(1) > 0).long()
    for _ in range(options.epochs):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
    return {
        "epoch": options.epochs,
        "accuracy": np.mean((model(points).argmax(1) == labels).numpy()),
        "args": options,
        "stopping": EarlyStopping(patience=5),
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
    }


if __name__ == "__main__":
    options = argparse.Namespace(lr=0.1, width=16, epochs=50, out=PurePosixPath("runs/xor"))
    torch.save(train(options), Path(__file__).with_name("checkpoint.pt"))
