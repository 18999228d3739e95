"""A model from the Hugging Face hub, converted without torch and loaded again."""

import pytest
import safetensors.torch
import torch

from tests.processes import cli_without_torch

TOKENS = torch.tensor([[464, 2068, 7586, 21831, 18045]])


@pytest.fixture(scope="module")
def trained():
    """distilgpt2 after one step of training, with its optimizer and the logits that it gives."""
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    optimizer = torch.optim.AdamW(model.transformer.h[-1].parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    model.zero_grad()
    return model, optimizer, model(TOKENS).logits


def convert(*arguments):
    done = cli_without_torch("convert", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def logits_with(model, state):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    model.load_state_dict(state)
    return model(TOKENS).logits


def test_a_training_checkpoint(trained, tmp_path):
    model, optimizer, logits = trained
    source, clean = tmp_path / "last.ckpt", tmp_path / "clean.pt"
    checkpoint = {"model": model.state_dict(prefix="module."), "optimizer": optimizer.state_dict()}
    torch.save(checkpoint | {"config": model.config}, source)

    convert(source, clean)
    loaded = torch.load(clean, mmap=True)
    optimizer.load_state_dict(loaded["optimizer"])
    assert loaded["config"]["n_layer"] == 6
    assert logits_with(model, {k[7:]: t for k, t in loaded["model"].items()}).equal(logits)

    options = "--select", "model", "--strip-prefix", "module.", "--max-shard-size", "200MB"
    printed = convert(source, tmp_path / "model.safetensors", *options)
    assert "left out optimizer" in printed and "transformer.wte.weight, lm_head.weight" in printed
    model.config.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path)(TOKENS).logits.equal(logits)
    for path in tmp_path.iterdir():
        path.unlink()  # pytest keeps its folders, and these files are large


def test_a_whole_pickled_model(trained, tmp_path):
    model, _, logits = trained
    source, output = tmp_path / "whole.pt", tmp_path / "model.safetensors"
    torch.save(model, source)
    convert(source, output)
    assert cli_without_torch("diff", source, output).returncode == 0
    assert logits_with(model, safetensors.torch.load_file(output)).equal(logits)
    for path in tmp_path.iterdir():
        path.unlink()
