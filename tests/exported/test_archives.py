"""The container: every release, the commands, several models, and hostile content."""

import io
import json
import pickle
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest

pytest.importorskip("torch")
import torch
from torch.export.pt2_archive._package import load_pt2, package_pt2

import ivalue
from ivalue.cli import main
from ivalue.tensors.bridge import to_torch
from ivalue.values.tree.structure import Substitution
from tests.exported import zoo
from tests.exported.comparing import assert_same, edited, members_of, zipped

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PAYLOAD = "__import__('os').system('true')"


@pytest.fixture
def command(capsys, tmp_path):
    def run(name, data, *options):
        (path := tmp_path / "given.pt2").write_bytes(data)
        status = main([name, str(path), *map(str, options)])
        return status, "".join(capsys.readouterr())

    return run


def on_torch(value):
    return Substitution(lambda it: to_torch(it) if type(it) is np.ndarray else it).run(value)


def replay(model, path, adapt):
    for call in adapt(ivalue.load(path.with_suffix(".calls.pt"))["calls"]):
        with torch.no_grad():
            assert_same(model(*call["args"], **call["kwargs"]), call["result"])
        assert_same(call["args"], call.get("args_after", call["args"]))


def test_archives_of_every_release_give_their_results(cases, command):
    paths = sorted((cases / "pt2").glob("*.pt2"))
    assert len(paths) > 50
    for path in paths:
        state = ivalue.load(path.with_suffix(".calls.pt"))["state_dict"]
        with ivalue.open(path) as checkpoint:
            assert_same({name: checkpoint[name].read() for name in state}, dict(state))
            assert checkpoint.keys() == state.keys()
            assert all(part.used for part in checkpoint.parts)
        replay(ivalue.load(path), path, lambda calls: calls)
        replay(ivalue.load(path, tensors="torch", mmap=True), path, on_torch)
        assert command("verify", path.read_bytes())[0] == 0


def test_torch_loads_old_archives_once_they_are_converted(cases, tmp_path):
    paths = sorted((cases / "pt2").glob("torch-2.[1-5].?_*.pt2"))
    assert len(paths) > 20
    for path in paths:
        ivalue.convert(path, new := tmp_path / path.name)
        replay(torch.export.load(new).module(), path, on_torch)
        assert ivalue.diff(ivalue.load(path), ivalue.load(new)) == []


def test_the_commands_take_a_program(command, tmp_path):
    data = zoo.archive_of("tied")
    model = ivalue.load(data)
    assert model.inputs[0] in command("inspect", data)[1]
    assert "aten::linear(%x" in command("graph", data)[1]
    assert "aten.linear.default(input=x" in command("graph", data, "--code")[1]
    assert command("run", data, "-o", tmp_path / "y.npy")[0] == 0
    assert_same(np.load(tmp_path / "y.npy"), model(*model.example_inputs[0]))
    assert "to be 4 (fixed at export)" in command("run", data, "[[1.0]]")[1]
    assert command("convert", data, tmp_path / "w.safetensors")[0] == 0
    assert ivalue.load(tmp_path / "w.safetensors").keys() == model.state_dict().keys()
    with pytest.raises(ivalue.UsageError, match="whole"):
        ivalue.convert(data, tmp_path / "half.pt2", dtype="float16")

    def change(document):
        document["graph_module"]["graph"]["nodes"][-1]["target"] = "torch.ops.aten.sub.Tensor"

    assert ivalue.diff(data, edited(data, change))
    assert not ivalue.diff(data, edited(data, lambda it: it.update(torch_version="other")))


def test_several_models_come_by_name(command):
    programs = {name: zoo.program_of(name) for name in ("tied", "cond")}
    package_pt2(buffer := io.BytesIO(), exported_programs=programs, extra_files={"a": "b"})
    models = ivalue.load(data := buffer.getvalue())
    assert sorted(models) == ["cond", "tied"]
    assert models["cond"].extra_files == {"a": b"b"}
    assert not ivalue.diff(ivalue.load(data, member="cond"), models["cond"])
    assert "--member" in command("run", data)[1]
    assert command("run", data, "--member", "tied")[0] == command("verify", data)[0] == 0
    with pytest.raises(ivalue.MissingFileError, match="no model 'other'"):
        ivalue.load(data, member="other")


def test_several_models_are_saved_as_one_archive(tmp_path):
    models = {name: ivalue.load(zoo.archive_of(name)) for name in ("tied", "changed_buffers")}
    ivalue.save(models, tmp_path / "both.pt2")
    ivalue.convert(tmp_path / "both.pt2", path := tmp_path / "again.pt2")
    assert ivalue.verify(path).status == "clean"
    assert ivalue.diff(ivalue.load(path), models) == []
    for name, program in load_pt2(str(path)).exported_programs.items():
        assert_same(program.module()(torch.ones(3, 4)), models[name](np.ones((3, 4), "float32")))
    assert str(ivalue.convert(path, tmp_path / "weights.pt")).count("the code of") == 2
    left_out = str(ivalue.convert(path, tmp_path / "one.pt2", member="tied"))
    assert "changed_buffers.json: it is no part of the model" in left_out
    with pytest.raises(ivalue.UnsupportedValueError, match="cannot name the file"):
        ivalue.save({"../up": models["tied"]}, path)
    for name, model in models.items():
        model.extra_files["name"] = name
    with pytest.raises(ivalue.UnsupportedValueError, match="differ in the extra file"):
        ivalue.save(models, path)


def test_a_tensor_subclass_is_read_named_and_saved_back():
    pytest.importorskip("expecttest")
    from torch.testing._internal.two_tensor import TwoTensor

    linear = torch.nn.Linear(2, 2)
    linear.weight = torch.nn.Parameter(TwoTensor(torch.ones(2, 2), torch.eye(2)))
    model = ivalue.load(zoo.saved(torch.export.export(linear, (torch.ones(1, 2),))))
    assert_same(model.state_dict()["weight.b"], torch.eye(2))
    with pytest.raises(ivalue.FormatError, match="'weight' is a tensor subclass"):
        model(np.ones((1, 2), "float32"))
    with pytest.raises(ivalue.UsageError, match="tensor subclass"):
        model.load_state_dict(model.state_dict())
    ivalue.save(model, buffer := io.BytesIO(), keep_foreign=True)
    buffer.seek(0)
    assert_same(torch.export.load(buffer).state_dict["weight"].b, torch.eye(2))


def test_an_archive_may_be_unzipped_compressed_or_hidden(tmp_path):
    data = zoo.archive_of("tied")
    zipfile.ZipFile(io.BytesIO(data)).extractall(tmp_path)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members_of(data).items():
            archive.writestr(f".hidden/{name}", content)
    for other in tmp_path, packed.getvalue():
        assert ivalue.diff(ivalue.load(data), ivalue.load(other)) == []


def test_weights_are_read_where_the_graph_is_not(command):
    data = zoo.archive_of("tied")
    state = ivalue.load(data).state_dict()
    newer = edited(data, lambda it: it["schema_version"].update(major=9))
    broken = zipped(members_of(data) | {"models/model.json": b"{"})
    for content in newer, broken:
        with ivalue.open(content) as checkpoint:
            assert_same({name: ref.read() for name, ref in checkpoint.items()}, state)
            assert "not read: the graph" in checkpoint.notes[0]
        status, text = command("inspect", content)
        assert (status, "missing on NumPy: none\n" in text) == (0, False)
    assert [ivalue.verify(it).status for it in (newer, broken)] == ["unreadable", "damaged"]
    with pytest.raises(ivalue.FormatError, match=r"schema 9\.\d+, .* schemas 1 to 8"):
        ivalue.load(newer)
    with pytest.raises(ivalue.FormatError, match="cannot be read"):
        ivalue.load(broken)(np.ones((2, 4), np.float32))


def test_a_model_exported_without_its_weights_gives_no_result():
    with torch.device("meta"):
        program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    with pytest.raises(ivalue.FormatError, match="without its weights"):
        ivalue.load(zoo.saved(program))(np.ones(2, np.float32))


def test_damaged_weights_are_noticed(command):
    data = zoo.archive_of("tied")
    weight = ivalue.load(data).first.weight.tobytes()
    damaged = data.replace(weight, weight[::-1])
    with pytest.raises(ivalue.FormatError, match="CRC"):
        ivalue.load(damaged)
    with ivalue.open(damaged) as checkpoint, pytest.raises(ivalue.FormatError, match="CRC"):
        checkpoint["first.weight"].read()
    assert command("verify", damaged)[0] == 1

    def widen(config):
        config["config"]["first.bias"]["tensor_meta"]["sizes"] = [{"as_int": 2**40}]

    with pytest.raises(ivalue.FormatError):
        ivalue.load(edited(data, widen, "data/weights/model_weights_config.json"))


def test_compiled_code_is_listed_and_never_run(command):
    compiled = {"data/aotinductor/model/a.so": b"\x7fELF", "data/aotinductor/model/a.cpp": b"int"}
    alone = zipped({"archive_format": b"pt2", "archive_version": b"0"} | compiled)
    assert "a.so" in command("inspect", alone)[1]
    with pytest.raises(ivalue.FormatError, match="AOTInductor, which is never run"):
        ivalue.load(alone)
    beside = zipped(members_of(zoo.archive_of("tied")) | compiled)
    assert ivalue.load(beside)(np.ones((2, 4), np.float32)).shape == (2, 4)
    for data in alone, beside:
        status, text = command("verify", data)
        assert (status, "AOTInductor" in text) == (3, True)
        assert command("verify", data, "--allow", "code")[0] == 0


def first_node(document):
    return document["graph_module"]["graph"]["nodes"][0]


def call_of(document):
    return document["graph_module"]["module_call_graph"][0]["signature"]


def with_size(document):
    size = document["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][0]
    size["as_expr"]["expr_str"] = PAYLOAD


def with_factory(document):
    context = {
        "default_factory_module": "os",
        "default_factory_name": "system",
        "dict_context": [0],
    }
    leaf = {"type": None, "context": None, "children_spec": []}
    tree = {"type": "collections.defaultdict", "context": context, "children_spec": [leaf]}
    call_of(document)["out_spec"] = json.dumps([1, tree])


HOSTILE = {
    "size": with_size,
    "size as text": lambda it: it["range_constraints"].update({f'Integer("{PAYLOAD}")': {}}),
    "guard": lambda it: it.update(guards_code=[PAYLOAD]),
    "guard by attributes": lambda it: it.update(guards_code=["L['x'].__class__.system('true')"]),
    "guard by a quote": lambda it: it.update(guards_code=["L['\" + system(1) + \"'] == 1"]),
    "guard by long quotes": lambda it: it.update(guards_code=["L['''+system('')+'''] == 1"]),
    "target": lambda it: first_node(it).update(target="torch.os.system"),
    "operator": lambda it: first_node(it).update(target="torch.ops.aten.from_file.default"),
    "factory": with_factory,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_what_torch_would_run_is_reported_and_not_run(name, command):
    data = edited(zoo.archive_of("tied"), HOSTILE[name])
    status, text = command("verify", data, "--allow", "code,extra")
    assert status in ((3, 4) if name in ("target", "operator") else (4,))
    assert "system" in text or "from_file" in text
    model = ivalue.load(data)
    with nullcontext() if name == "factory" else pytest.raises(ivalue.Error):  # we need no factory
        model(np.ones((2, 4), np.float32))
    with pytest.raises(ivalue.ForeignError, match="keep_foreign"):
        ivalue.save(model, io.BytesIO())


def test_only_the_keys_of_arguments_are_pasted_into_source():
    labelled = zoo.Net(lambda _, x: {"men's": x + 1}), torch.ones(2)
    keyed = zoo.Net(lambda _, x: x["men's"] + 1), {"men's": torch.ones(2)}
    programs = [torch.export.export(model, (x,)) for model, x in (labelled, keyed)]
    assert [ivalue.verify(zoo.saved(it)).status for it in programs] == ["clean", "dangerous"]


def test_names_that_torch_pastes_into_source_are_reported(command):
    for edit in (
        lambda it: first_node(it).update(name=f"x = {PAYLOAD}; y"),
        lambda it: call_of(it).update(forward_arg_names=[f"x={PAYLOAD}"]),
    ):
        assert command("verify", edited(zoo.archive_of("tied"), edit), "--allow", "code")[0] > 2


def test_a_keyword_must_be_a_name():
    def rename(document):
        call = call_of(document)
        call.update(forward_arg_names=None, in_spec=call["in_spec"].replace("flag", "a=print()"))

    report = ivalue.verify(edited(zoo.archive_of("nested"), rename))
    assert report.status == "dangerous"


def test_the_keys_of_the_examples_are_audited():
    data = zoo.saved(torch.export.export(zoo.Net(lambda _, x: x["a"]), ({"a": torch.ones(2)},)))
    torch.save((({'"+print()+"': torch.ones(2)},), {}), examples := io.BytesIO())
    data = zipped(members_of(data) | {"data/sample_inputs/model.pt": examples.getvalue()})
    assert ivalue.verify(data).status == "dangerous"
    with pytest.raises(ivalue.ForeignError, match="keep_foreign"):
        ivalue.save(ivalue.load(data), io.BytesIO())


@pytest.mark.parametrize(
    "edit",
    [
        lambda it: it.update(guards_code={"print()": 1}),
        lambda it: first_node(it).update(target="torch.ops.aten._reshape_alias.default"),
    ],
    ids=["guards as keys", "unchecked memory"],
)
def test_what_is_refused_elsewhere_is_not_clean(edit):
    assert ivalue.verify(edited(zoo.archive_of("tied"), edit)).status != "clean"


@pytest.mark.parametrize(
    "record",
    ["data/sample_inputs/model.pt", "data/weights/model.pt", "data/constants/opaque_obj_0"],
)
def test_every_nested_pickle_is_audited(record, command):
    members = members_of(zoo.archive_of("tied"))
    config = json.loads(members[name := "data/constants/model_constants_config.json"])
    if "obj" in record:  # torch goes by its name, whatever the entry says
        config["config"]["second.offset"]["path_name"] = "opaque_obj_0"
    value = ((print,), {}) if "sample" in record else {"first.weight": print}
    data = zipped(members | {record: pickle.dumps(value, 2), name: json.dumps(config)})
    status, text = command("verify", data, "--allow", "code,extra")
    assert status > 2
    assert "print" in text


@pytest.mark.parametrize(
    "guard", ["9**9**9**9 > 0", "1 << 10**12 > 0", "-" * 50_000 + "1"], ids=len
)
def test_a_guard_cannot_stall_a_call(guard):
    model = ivalue.load(edited(zoo.archive_of("tied"), lambda it: it.update(guards_code=[guard])))
    with pytest.raises((ivalue.LimitError, ivalue.FormatError)):
        model(np.ones((2, 4), np.float32))


def test_loops_inside_the_tests_of_loops_cannot_stall_lowering():
    def nest(document):
        (loop,) = [
            it for it in document["graph_module"]["graph"]["nodes"] if "loop" in it["target"]
        ]
        outer = json.dumps(loop["inputs"][0]["arg"]["as_graph"]["graph"])
        for _ in range(40):
            test = json.loads(outer)
            given = [each["as_tensor"] for each in test["inputs"]]
            lists = [{"name": "", "arg": {"as_tensors": it}} for it in (given[:2], given[2:])]
            test["nodes"].append(loop | {"inputs": loop["inputs"][:2] + lists})
            loop["inputs"][0] = {"name": "", "arg": {"as_graph": {"name": "g", "graph": test}}}

    model = ivalue.load(edited(zoo.archive_of("while_loop"), nest))
    with ivalue.limits.override(repeats=1000), pytest.raises(ivalue.LimitError, match="repeats"):
        model.missing()
