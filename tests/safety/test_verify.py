"""What `ivalue.verify` finds. The pickles are bytes that nothing here unpickles."""

import gzip
import inspect
import io
import pickle
import random
import warnings
import zipfile
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch

import ivalue
from tests.files.making import archive_of, call, flipped, literal, members_of, name, saved, zipped

CLEAN = saved({"w": torch.ones(2)})
SYSTEM = call("os.system", "true")
PLAIN = b"\x80\x02" + SYSTEM + b"."
OLDEST = b"cos\nsystem\n(S'true'\ntR."


def stack_global(module, attribute):
    return b"\x80\x04" + literal(module) + literal(attribute) + b"\x93."


def attribute_of(owner, attribute):
    return name("builtins.getattr") + b"(" + owner + literal(attribute) + b"tR"


def array_file(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def object_array(content):
    data = array_file(np.array([None]))
    return data[: data.index(b"\n") + 1] + content


def folder_of(files, folder):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder


def script(function=torch.nn.ReLU(), **options):  # noqa: B008
    torch.jit.save(torch.jit.script(function), file := io.BytesIO(), **options)
    return file.getvalue()


ALIASES = """posix:system nt:system __builtin__:eval __builtin__:execfile __builtin__:file
commands:getoutput urllib2:urlopen httplib:HTTPConnection cPickle:loads _io:open _socket:socket
torch:serialization.os.system torch.nn.modules.module:torch.load torch:hub.load os:system.__call__
torch.serialization:tarfile.open collections:OrderedDict.__init__.__globals__ operator:attrgetter
pathlib:Path.write_text builtins:getattr numpy:load dill._dill:_create_function"""


@pytest.mark.parametrize("spelled", ALIASES.split())
def test_no_wildcard_allows_a_dangerous_name(spelled):
    module, attribute = spelled.split(":")
    for data in stack_global(module, attribute), f"c{module}\n{attribute}\n.".encode():
        assert ivalue.verify(data, allow=["*", "torch.nn", "code", "extra"]).status == "dangerous"


@pytest.mark.parametrize(
    "spelled", ["scipy.signal.Filter", "my.ssl.Net", "numpy.random._pickle.a", "functools.partial"]
)
def test_other_names_are_flagged(spelled):
    assert ivalue.verify(archive_of(call(spelled))).status == "flagged"
    assert ivalue.verify(archive_of(call(spelled)), allow=spelled[:3] + "*")


def test_a_dangerous_name_can_be_spelled_out():
    assert ivalue.verify(PLAIN, allow=["os.system"]).status == "clean"


HIDDEN = {
    "getattr chain": archive_of(attribute_of(attribute_of(name("torch.nn"), "os"), "system")),
    "method of a path": archive_of(attribute_of(call("pathlib.PosixPath", "a"), "unlink")),
    "computed attribute": archive_of(name("builtins.getattr") + b"(N" + call("a.b") + b"tR"),
    "computed name": b"\x80\x04" + literal("os") + call("builtins.str", "system") + b"\x93.",
    "then damage": PLAIN[:-1] + b"\xff",
    "cut off text": b"cos\nsystem\n",
    "after what the reader refuses": archive_of(call("torch.Size", "a") + SYSTEM),
    "after an odd memo index": archive_of(b"Nr\xff\xff\xff\x0f" + SYSTEM),
    "after an octal number": archive_of(b"I010\n" + SYSTEM),
    "second pickle": pickle.dumps(1, 2) + PLAIN,
    "wrong CRC": flipped(archive_of(SYSTEM), b"true"),
    "zip without its directory": archive_of(SYSTEM)[:-60],
    "zip cut in its pickle": archive_of(SYSTEM)[:62],
    "cut deflated zip": zipped(members_of(archive_of(SYSTEM)), zipfile.ZIP_DEFLATED)[:-60],
    "second zip": CLEAN + archive_of(SYSTEM),
    "zip after an image": b"\x89PNG\r\n" + archive_of(SYSTEM),
    "unused member": zipped(members_of(CLEAN) | {"archive/notes.txt": OLDEST}),
    "extra file": script(_extra_files={"a.json": PLAIN}),
    "bytes": saved({"a": PLAIN}),
    "bytes of the oldest protocol": pickle.dumps([OLDEST], 4),
    "bytearray": pickle.dumps([bytearray(PLAIN)], 5),
    "compressed bytes": saved([gzip.compress(archive_of(SYSTEM))]),
    "storage": b"\x80\x02"
    + call("torch.storage._load_from_bytes", literal(archive_of(SYSTEM)))
    + b".",
    "npy": object_array(PLAIN),
    "npz": zipped({"a.npy": object_array(PLAIN)}, zipfile.ZIP_DEFLATED),
    "compressed npy": gzip.compress(object_array(PLAIN)),
    "joblib": zlib.compress(PLAIN),
}


@pytest.mark.parametrize("how", HIDDEN)
def test_danger_is_found_by_content(how, tmp_path):
    files = {"notes.txt": HIDDEN[how], "model.pt": b"<html>", "README.md": b"hello"}
    for given in HIDDEN[how], zipped(files), folder_of(files, tmp_path):
        assert ivalue.verify(given, allow="*,code,extra").status == "dangerous"


def test_a_finding_has_its_file_path_and_arguments(tmp_path):
    inner = b"\x80\x02]" + SYSTEM + b"a."
    model = torch.nn.Sequential(torch.nn.ReLU())
    model[0].kept = {"hook": inner}
    folder_of({"a/b.zip": zipped({"c.pt": saved({"model": model})})}, tmp_path)
    (finding,) = ivalue.verify(tmp_path, allow="torch.nn").findings
    assert (finding.status, finding.file) == ("dangerous", f"{tmp_path}/a/b.zip/c.pt")
    assert (finding.name, finding.arguments) == ("os.system", "('true')")
    assert finding.path == "['model']['0'].kept['hook'][0]"
    assert ivalue.verify(archive_of(SYSTEM + b"0N")).findings[0].path is None


def test_findings_are_bounded_and_stay_text():
    bomb = literal("<b>\x1b" * 999) + b"2\x86" * 200
    many = b"".join(call("os.system", str(n)) + b"0" for n in range(500))
    verdict = ivalue.verify(archive_of(name("os.system") + bomb + b"R" + many))
    assert len(verdict.findings) == 10 and len(verdict.findings[0].arguments) < 400
    verdict = ivalue.verify(archive_of(call("os.system", "<b>\x1b")))
    assert "\x1b" not in repr(verdict) and "dangerous: os.system('<b>" in repr(verdict)
    assert "&lt;b&gt;" in verdict._repr_html_() and "<b>" not in verdict._repr_html_()


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({"a.npy": array_file(np.ones(3)), "b.npy": array_file(np.array([{}, 1]))}, "clean"),
        ({".git/objects/ab/cd": zlib.compress(b"blob 1\0a")}, "clean"),
        ({"a.npy": array_file(np.ones(3))[:-1]}, "damaged"),
        ({"a.safetensors": b"version https://git-lfs"}, "damaged"),
        ({"data": b"\x7fELF\2"}, "flagged"),
        ({"a.py": b"", "a.pt": CLEAN[:-9]}, "flagged"),
        ({"a": b"\x89HDF"}, "unreadable"),
        ({"a.onnx": b"\x08\x07\x12\0"}, "unreadable"),
        ({"a.pt": zlib.compress(pickle.dumps(1))}, "unreadable"),
        ({"pytorch_model.bin": zipped({"a": PLAIN})}, "dangerous"),
        ({f"model.{v}.safetensors": safetensors.torch.save({}) for v in "ab"}, "clean"),
    ],
    ids=range(11),
)
def test_the_status_of_a_folder(files, status, tmp_path):
    verdict = ivalue.verify(folder_of(files | {"config.json": b"{}", "b.pt": CLEAN}, tmp_path))
    assert verdict.status == status, verdict
    assert "config.json" in [part.name for part in verdict.passed_over]


def test_processes_find_what_one_does(tmp_path):
    files = {f"{n % 3 or ''}/{how}".lstrip("/"): HIDDEN[how] for n, how in enumerate(HIDDEN)}
    folder_of(files | {f"{n}.pt": CLEAN for n in range(40)} | {"README": b"hello"}, tmp_path)
    alone, shared = (ivalue.verify(tmp_path, processes=count).as_dict() for count in (1, 3))
    assert alone == shared and len(alone["findings"]) > len(HIDDEN)


def test_only_a_link_out_of_the_folder_is_unread(tmp_path):
    folder = folder_of({"step1/a.pt": CLEAN}, tmp_path / "run")
    (folder / "latest").symlink_to("step1")
    assert ivalue.verify(folder).status == "clean"
    (folder / "other").symlink_to(tmp_path)
    assert ivalue.verify(folder).status == "unreadable"


def test_a_damaged_shard_hides_no_other(tmp_path):
    index = b'{"weight_map": {"a": "1.bin", "b": "2.bin"}}'
    folder_of({"i.json": index, "1.bin": CLEAN[:-9], "2.bin": PLAIN}, tmp_path)
    findings = ivalue.verify(tmp_path / "i.json").findings
    assert [(f.status, f.file) for f in findings] == [
        ("dangerous", f"{tmp_path}/2.bin"),
        ("damaged", f"{tmp_path}/1.bin"),
    ]


def test_what_is_missing_raises_and_a_limit_is_no_damage(tmp_path):
    with pytest.raises(ivalue.MissingFileError):
        ivalue.verify(tmp_path / "none")
    with ivalue.limits.override(archive_depth=1):
        assert ivalue.verify(zipped({"a": zipped({"b": CLEAN})})).status == "unreadable"


def reads_a_file(path: str):
    return torch.from_file(path)


def test_script_archives(tmp_path):
    extra = {"config.json": "{}", "table": bytes(range(1, 256))}
    module = torch.jit.trace(lambda x: x + torch.ones(2), torch.ones(2))
    mobile = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))
    frozen = torch.jit.freeze(mobile.eval())
    files = [
        each._save_to_buffer_for_lite_interpreter(_extra_files=extra) for each in (mobile, frozen)
    ]
    for data in *files, script(_extra_files=extra), module.save_to_buffer():
        assert [finding.kind for finding in ivalue.verify(data).findings] == ["code"]
    assert ivalue.verify(script(reads_a_file), allow="code").status == "dangerous"


def instance_of(cls):
    nn = torch.nn
    special = {
        "AdaptiveLogSoftmaxWithLoss": lambda: cls(16, 4, [2]),
        "DataParallel": lambda: cls(nn.ReLU()),
        "FractionalMaxPool2d": lambda: cls(2, 2),
        "FractionalMaxPool3d": lambda: cls(2, 2),
        "RNNBase": lambda: cls("LSTM", 2, 2),
        "RNNCellBase": lambda: cls(2, 2, True, 1),
        "Transformer": lambda: cls(2, 2, 1, 1, 2, activation="gelu"),
        "TransformerDecoder": lambda: cls(nn.TransformerDecoderLayer(2, 2), 1),
        "TransformerEncoder": lambda: cls(nn.TransformerEncoderLayer(2, 2), 1),
        "Unflatten": lambda: cls(0, (1, 1)),
    }
    if cls.__name__ in special:
        return special[cls.__name__]()
    for count in range(4):
        try:
            return cls(*[2] * count)
        except TypeError:
            pass
    raise AssertionError(cls)


def test_torch_nn_allows_every_stock_layer_and_activation():
    with warnings.catch_warnings(action="ignore"):
        values = [instance_of(cls) for _, cls in inspect.getmembers(torch.nn, inspect.isclass)]
    functions = {name.lower() for name in torch.nn.modules.activation.__all__} | {"leaky_relu"}
    values += [getattr(torch.nn.functional, name, None) for name in sorted(functions)]
    values += [torch.tanh, torch.relu_]
    assert len(values) > 180
    for data in saved(values), saved(values, protocol=4), saved(values, legacy=True):
        verdict = ivalue.verify(data, allow=["torch.nn"])
        assert verdict.status == "clean", str(verdict)


@pytest.mark.parametrize(
    "body",
    [
        name("torch.nn.modules.module.register_module_forward_hook"),
        name("torch.nn.utils.parametrize.register_parametrization"),
        name("torch.nn.modules.linear.Unheard"),
        attribute_of(name("torch.nn.modules.module.Module"), "apply"),
        attribute_of(name("torch._C._VariableFunctionsClass"), "from_file"),
    ],
    ids=range(5),
)
def test_torch_nn_allows_nothing_else(body):
    assert ivalue.verify(archive_of(body), allow="torch.nn").status in ("flagged", "dangerous")


def test_any_bytes_give_a_verdict():
    chance, files = random.Random(0), list(HIDDEN.values())
    for _ in range(600):
        data = bytearray(chance.choice(files))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice(b"()0]}Rabcehqstu\x85\x93\x90\0\xff")
        verdict = ivalue.verify(bytes(data))
        assert verdict.as_dict()["status"] in str(verdict)
