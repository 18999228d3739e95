"""The files that the commands of the README, the guide and the command line's page are given."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import torch

import ivalue
from fuzz.ranks import write_zero
from tests.cases import CASES

WIDTH, WORDS, LAYERS = 64, 1000, 12


def language_model(seed):
    random = np.random.RandomState(seed)  # NumPy never changes the numbers of this generator
    shapes = {"embed.weight": (WORDS, WIDTH)}
    for layer in range(LAYERS):
        shapes[f"blocks.{layer}.attention.weight"] = (3 * WIDTH, WIDTH)
        shapes[f"blocks.{layer}.mlp.weight"] = (4 * WIDTH, WIDTH)
    shapes["head.weight"] = (10, WIDTH)
    return {name: random.randn(*shape).astype("f4") / 8 for name, shape in shapes.items()}


def write_model_folder(folder, weights):
    folder.mkdir()
    ivalue.save(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"hidden_size": WIDTH}))
    (folder / "tokenizer.json").write_text("{}")


def write_training_run(folder, weights):
    for epoch in (1, 2, 3):
        ivalue.save(language_model(epoch), folder / f"epoch{epoch}.pt")
    ivalue.save(weights, folder / "base.pt")
    change = language_model(4)
    moved = {"blocks.11.mlp.weight": 0.01, "head.weight": 0.25}
    tuned = weights | {name: weights[name] + by * change[name] for name, by in moved.items()}
    ivalue.save(tuned, folder / "tuned.pt")

    state = {f"model.{name}": weight for name, weight in weights.items()}
    moments = [{"exp_avg": list(change.values())}]
    last = {"epoch": 3, "state_dict": state, "optimizer_states": moments}
    ivalue.save(last, folder / "last.ckpt")
    broken = np.full_like(weights["head.weight"], np.nan)
    ivalue.save(weights | {"head.weight": broken}, folder / "diverged.pt")
    (folder / "cut.pt").write_bytes((folder / "base.pt").read_bytes()[:-40_000])

    (folder / "zero-run").mkdir()
    (folder / "zero-run/latest").write_text("global_step500")
    write_zero(folder / "zero-run/global_step500", weights, stage=3, world=4)


def write_upload(folder, weights):
    write_model_folder(folder, weights)
    with zipfile.ZipFile(folder / "old.zip", "w") as archive:
        hook = b"cos\nsystem\nVecho hello\n" + pickle.TUPLE1 + pickle.REDUCE
        archive.writestr("model.pkl", b"\x80\x02}Vhook\n" + hook + pickle.SETITEM + pickle.STOP)


def write_classifier(folder):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(1))
    weight = torch.arange(12.0).reshape(3, 4) / 8
    model.load_state_dict({"0.weight": weight, "0.bias": torch.tensor([2.0, 1.0, 0.0])})
    torch.jit.script(model.eval()).save(str(folder / "classifier.pt"))
    np.save(folder / "batch.npy", np.eye(2, 4, dtype="f4"))


def write_all(folder):
    weights = language_model(0)
    write_model_folder(folder / "tiny-gpt", weights)
    write_upload(folder / "upload", weights)
    write_training_run(folder, weights)
    write_classifier(folder)
    if CASES:  # only torch 2.4 itself can write this file
        shutil.copy(CASES / "pt2/torch-2.4.1_mlp.pt2", folder / "old.pt2")
