import warnings

import numpy as np
import pytest
import torch

import ivalue
from tests.corpus import each_entry, entries
from tests.files.making import assert_same_tensor
from tests.processes import run_without_torch


def is_checkpoint(entry):
    return entry["format"] != "torchscript"


@each_entry(lambda entry: entry["torch_result"] == "weights_only ok")
def test_a_real_file_holds_what_torch_finds(entry):
    with warnings.catch_warnings(action="ignore"):
        theirs = torch.load(entry["path"], map_location="cpu", weights_only=True)
    wanted = ivalue.state_dict(theirs)
    for options in {}, {"mmap": True}, {"tensors": "torch"}:
        ours = ivalue.load(entry["path"], **options)
        assert type(ours) is type(theirs) or isinstance(theirs, torch.Tensor)
        assert ivalue.diff(ours, theirs) == []
        for name, tensor in ivalue.state_dict(ours).items():
            assert_same_tensor(tensor, wanted[name])


def test_every_real_checkpoint_loads_inspects_and_verifies_without_torch(corpus):
    code = """
import ivalue
from ivalue.cli import main
for path in sys.argv[1:]:
    ivalue.to_plain(ivalue.load(path, typed=True))
    assert main(["inspect", "--stats", path]) == main(["inspect", "--json", path]) == 0
    assert main(["verify", "--allow", "*", path]) == 0, path
"""
    run_without_torch(code, *(entry["path"] for entry in entries(is_checkpoint)))


@each_entry(lambda entry: "gopickle" in entry["file"] and "bool" not in entry["file"])
def test_every_protocol_gives_the_numbers_that_were_saved(entry):
    found = ivalue.load(entry["path"])
    assert found.dtype.name in entry["file"]
    floats, signed = [1.2, -3.4, 5.6, -7.8], [1, -2, 3, -4]
    wanted = (
        floats
        if "float" in entry["file"]
        else [1, 10, 100, 255]
        if "uint" in entry["file"]
        else signed
    )
    assert found.astype(float).tolist() == pytest.approx(wanted, rel=0.01)


def test_a_tar_file(corpus):
    found = ivalue.load(corpus / "tracel-ai__burn/tar_multi_dtype.tar")
    assert found["float_tensor"].tolist() == [1.5, 2.5, 3.5]
    assert found["int_tensor"].tolist() == [10, 20, 30, 40]


def test_a_whole_model_from_a_gpu_whose_source_is_gone(corpus):
    model = ivalue.load(corpus / "faressc__steerable-nafx/compressor_full.pt")
    weight = model.blocks[0].conv.weight
    assert (model.name, type(weight), weight.shape) == ("__main__.TCN", np.ndarray, (32, 1, 9))
    assert str(ivalue.tensor_info(weight).device) == "cuda:0"
    assert ivalue.state_dict(model)["blocks.0.conv.weight"] is weight


def test_lightning_hyper_parameters(corpus):
    found = ivalue.load(corpus / "chemprop__chemprop/example_model_v2_classification_mol.pt")
    assert found["hyper_parameters"]["message_passing"].d_h == 300
