"""`verify` on the JSON files with which a model's folder names code."""

import base64
import json
import pickle
from argparse import Namespace

import numpy as np
import pytest

import ivalue

REMOTE = "someone/else--modeling.Model"
PIPELINE = {"_class_name": "StableDiffusionPipeline", "vae": ["diffusers", "AutoencoderKL"]}


def module(name):
    return {"idx": 0, "name": "0", "path": "", "type": name}


def verdict_on(folder, name, content, **options):
    ivalue.save({"w": np.ones(2)}, folder / "model.safetensors")
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return ivalue.verify(folder, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"auto_map": {"AutoModel": REMOTE}}),
        ("config.json", {"vision_config": {"auto_map": {"AutoConfig": REMOTE}}}),
        ("config.json", '{"\\u0061uto_map": {"AutoModel": "a/b--c.D"}}'),
        ("config.json", " " * 2_000_000 + json.dumps({"auto_map": {"AutoModel": REMOTE}})),
        ("config.json", {"custom_pipelines": {"task": {"impl": REMOTE, "pt": ["AutoModel"]}}}),
        ("config.json", {"_attn_implementation_internal": "someone/kernel"}),
        ("config.json", {"attn_implementation": {"": "someone/kernel@main:attend"}}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, REMOTE]}}),
        ("tokenizer_config.json", {"auto_map": [REMOTE, None]}),
        ("Config.4.0.0.json", {"auto_map": {"AutoModel": REMOTE}}),
    ],
    ids=lambda value: str(value).strip()[:40],
)
def test_code_in_another_repository_is_model_code(name, content, tmp_path):
    verdict = verdict_on(tmp_path, name, content)
    (finding,) = verdict.findings
    assert (finding.kind, finding.file) == ("code", f"{tmp_path}/{name}")
    assert finding.message.endswith("in another repository") and not verdict.passed_over
    assert ivalue.verify(tmp_path / name).status == "flagged"
    assert ivalue.verify(tmp_path, allow="code").status == "clean"


@pytest.mark.parametrize(
    "content", [{"auto_map": {"AutoModel": "absent.Model"}}, {"_class_name": ["absent", "Model"]}]
)
def test_so_is_a_file_that_is_not_in_the_folder(content, tmp_path):
    (finding,) = verdict_on(tmp_path, "config.json", content).findings
    assert finding.kind == "code" and finding.message.endswith("names 'absent.Model'")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model_index.json", PIPELINE | {"unet": ["mylib", "Net"]}),
        ("modular_model_index.json", {"unet": [None, None, {"type_hint": ["mylib", "Net"]}]}),
        ("modules.json", [module("mylib.Net")]),
        ("config.json", {"activation_function": "mylib.Net"}),
        ("router_config.json", {"types": {"query": "mylib.Net"}, "structure": {}}),
        (
            "adapter_config.json",
            {"auto_mapping": {"parent_library": "mylib", "base_model_class": "Net"}},
        ),
    ],
)
def test_a_class_to_import_counts_as_a_name_in_a_pickle_does(name, content, tmp_path):
    (finding,) = verdict_on(tmp_path, name, content).findings
    assert (finding.kind, finding.name) == ("name", "mylib.Net")
    assert ivalue.verify(tmp_path, allow="mylib.*").status == "clean"
    dangerous = json.dumps(content).replace("mylib", "transformers.os").replace("Net", "abort")
    assert verdict_on(tmp_path, name, dangerous).status == "dangerous"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"activation_function": "gelu_new", "_attn_implementation": "sdpa"}),
        ("config.json", {"auto_map": {}, "_name_or_path": "someone/else"}),
        ("config.json", {"_class_name": "UNet", "blocks": ["DownBlock2D", "AttnDownBlock2D"]}),
        ("config.json", {"_class_name": "UNet", "norms": ["rms_norm", "layer_norm"]}),
        ("config.json", {"activation_function": "torch.nn.modules.activation.Tanh"}),
        ("config.json", "{not JSON"),
        ("model_index.json", PIPELINE | {"checker": ["stable_diffusion", "SafetyChecker"]}),
        ("model_index.json", PIPELINE | {"checker": [None, None]}),
        ("modules.json", [module("sentence_transformers.models.Pooling")]),
        ("config.json", {"auto_map": 1, "parent_library": 2, "type": 3, "path": 4, "name": 5}),
    ],
)
def test_an_ordinary_configuration_is_passed_over(name, content, tmp_path):
    verdict = verdict_on(tmp_path, name, content)
    assert verdict.status == "clean" and [part.name for part in verdict.passed_over] == [name]


def test_a_configuration_that_cannot_be_parsed_here_is_not_clean(tmp_path):
    assert verdict_on(tmp_path, "config.json", "[" * 200_000).status == "unreadable"


@pytest.mark.parametrize("protocol", [0, 5])
@pytest.mark.parametrize("start", ["", " " * 1000])
def test_the_pickles_of_a_stable_baselines_agent(protocol, start, tmp_path):
    def settings(value):
        text = base64.encodebytes(pickle.dumps(value, protocol)).decode()
        return start + json.dumps({"gamma": 0.9, "policy": {":type:": "x", ":serialized:": text}})

    (finding,) = verdict_on(tmp_path, "data", settings(Namespace(f=eval))).findings
    assert (finding.kind, finding.name) == ("dangerous", "builtins.eval")
    assert finding.path == "['policy'].f"
    verdict = verdict_on(tmp_path, "data", settings([1, 2]))
    assert verdict.status == "clean" and not verdict.passed_over
    assert verdict_on(tmp_path, "data", {"gamma": 0.9}).passed_over[0].name == "data"
