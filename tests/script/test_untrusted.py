"""Archives that are damaged or hostile get a clear error, and nothing else happens."""

import io
import random
import zipfile

import numpy as np
import pytest

import ivalue
from fuzz import archive_source
from tests.script.handwritten import archive_from, fields, forward_of, instance, zipped
from tests.script.oracle import BACK_ENDS, saved

X = np.ones(2, "float32")


@pytest.mark.parametrize("tensors", BACK_ENDS)
@pytest.mark.parametrize(
    "line",
    [
        'torch.save(x, "{path}")',
        'torch.from_file("{path}", True, 4)',
        'ops.debugprims.load_tensor("{path}", [1], [1], dtype=6, device=torch.device("cpu"))',
        "ops.prim.PythonOp(x)",
        "ops.prim.GetAttr(x)",
        "ops.prim.CallMethod(x)",
        "ops.inductor._reinterpret_tensor(x, [1000], [1], 0)",
        "torch.as_strided(x, [1000], [1])",
        'open("{path}", "w")',
        '__import__("os")',
        '(x).tofile("{path}")',
        "(x).__class__",
        'getattr(x, "__class__")',
        'getattr(self, "__dict__")',
        'getattr(self, "_code")',
        "unchecked_cast(__torch__.M, x).training",
        "(unchecked_cast(__torch__.M, x)).tofile()",
        'ops.load_library.x("{path}")',
    ],
)
def test_source_reaches_nothing_outside(line, tensors, tmp_path):
    line = line.format(path=(tmp_path / "written").as_posix())
    members = f"training : bool\ndef forward(self, x: Tensor) -> Any:\n  y = {line}\n  return y"
    module = ivalue.load(archive_from(members, {"training": True}), tensors=tensors)
    with pytest.raises(ivalue.Error):
        module(X)
    assert list(tmp_path.iterdir()) == []


def test_names_and_strings_stay_text():
    name = "a'); raise SystemExit #"
    members = f"""
    __annotations__["{name}"] = int
    lambda : str
    def forward(self, from: int, class: str="\\"\\n); raise SystemExit #") -> Tuple[int, str]:
      import = torch.add(getattr(self, "{name}"), from)
      return (import, torch.add(class, self.lambda))
    """
    module = ivalue.load(archive_from(members, {name: 1, "lambda": "!"}))
    assert module(**{"from": 2}) == (3, '"\n); raise SystemExit #!')


def _setstate(*lines):
    body = "".join(f"  {line}\n" for line in lines)
    return archive_from(f"def __setstate__(self, n: int) -> NoneType:\n{body}  return None", 1)


@pytest.mark.parametrize(
    "lines",
    [
        ["while True:", "  pass"],
        ["_0 = (self).__setstate__(n, )"],
        ["s = [n]", "for _0 in range(100):", "  s = torch.add(s, s)"],
        ["_0 = torch.ones([1000000, 1000000])"],
    ],
)
def test_loading_is_bounded(lines):
    with ivalue.limits.override(load_steps=20_000), pytest.raises(ivalue.Error):
        ivalue.load(_setstate(*lines))


def test_sorting_objects_does_not_escape_the_bound():
    members = """
    def __lt__(self, other: __torch__.M) -> bool:
      while True:
        pass
      return True
    def __setstate__(self, n: int) -> NoneType:
      torch.sort([self, self])
      return None
    """
    with ivalue.limits.override(load_steps=1000), pytest.raises(ivalue.LimitError):
        ivalue.load(archive_from(members, 1))


def test_work_that_cannot_be_bounded_waits_for_a_call():
    members = """
    inverse : Tensor
    def forward(self) -> Tensor:
      return self.inverse
    def __setstate__(self, n: int) -> NoneType:
      self.inverse = torch.linalg_inv(torch.mul(torch.eye(n), 4))
      return None
    """
    module = ivalue.load(archive_from(members, 1))
    assert vars(module) == {"__state__": 1}
    assert module().tolist() == module.inverse.tolist() == [[0.25]]


def test_saving_is_bounded():
    members = "def __getstate__(self) -> int:\n  while True:\n    pass\n  return 1"
    with ivalue.limits.override(load_steps=1000), pytest.raises(ivalue.LimitError):
        saved(ivalue.load(archive_from(members)))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["return y"], "'y' is not defined at line 4"),
        (["y = (", "return x"], "malformed statement"),
        (["y = x", "  z = x", "return x"], "unexpected indentation"),
        (["if x:", "  pass", "return x"], "expected an 'else'"),
        (["return CONSTANTS.c0"], "'CONSTANTS.c0' is not defined"),
        (["return 99999999999999999999"], "does not fit 64 bits"),
        (["return " + "[" * 5000 + "]" * 5000], "malformed statement"),
        (["return " + "-" * 100_000 + "1"], "nests too deeply"),
        (["return (x)" + "[0]" * 2000], "nests too deeply"),
        (["x = (x, x)"] * 60 + ["return x"], "this type has more than"),
        (["a, b, = (x, x, x)", "return a"], "expected 2 values"),
        (["return annotate(Lost, x)"], "unknown type 'Lost'"),
        (["return (self).forward()"], "expected 2 arguments"),
        (["self.other = x", "return x"], "has no attribute 'other'"),
    ],
)
def test_bad_source_is_refused_when_it_is_needed(lines, message):
    module = ivalue.load(forward_of("x: Tensor) -> Tensor", *lines))
    with pytest.raises(ivalue.ParseError, match=message) as raised:
        module(X)
    assert "code/__torch__.py" in str(raised.value)


@pytest.mark.parametrize("header", ["class a.b(Interface):", "def a.b(x: int) -> int:"])
def test_a_definition_has_no_dot_in_its_name(header):
    with pytest.raises(ivalue.ParseError, match="expected a class or a function"):
        ivalue.load(archive_from("pass", others=f"{header}\n  pass"))


def _classes(count, base=""):
    method = "  def f(self) -> int:\n    return 1\n"
    bases = f"({base})" if base else ""
    return "".join(f"class {base}C{n}{bases}:\n{method}" for n in range(count))


def test_analysis_does_not_grow_with_the_square_of_the_classes():
    items = ", ".join(f"uninitialized(__torch__.C{n})" for n in range(400))
    mixed = forward_of("x: Tensor) -> Any", f"return [{items}]", others=_classes(400))
    with pytest.raises(ivalue.ParseError, match="implies far more"):
        ivalue.load(mixed)(X)
    calls = ["y = (unchecked_cast(__torch__.InterfaceC0, x)).f()"] * 40
    others = _classes(40) + _classes(1, "Interface")
    dispatching = ivalue.load(forward_of("x: Tensor) -> Any", *calls, "return y", others=others))
    with ivalue.limits.override(repeats=1000), pytest.raises(ivalue.LimitError, match="choice"):
        dispatching.missing()


def test_the_limits_on_source_hold():
    nested = [f"{' ' * depth}while x:" for depth in range(1200)]
    data = forward_of("x: bool) -> bool", *nested, " " * 1200 + "pass", "return x")
    with pytest.raises(ivalue.LimitError, match="depth"):
        ivalue.load(data)(False)
    with ivalue.limits.override(source_bytes=1000), pytest.raises(ivalue.LimitError):
        ivalue.load(data)


def test_a_small_file_cannot_hold_a_vast_source():
    data = forward_of("x: int) -> int", *["x = torch.neg(x)"] * 100_000, "return x")
    with zipfile.ZipFile(io.BytesIO(data)) as source:
        records = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
    with pytest.raises(ivalue.LimitError, match="inflation"):
        ivalue.load(zipped(records, zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (archive_from("n : int", {"n": "text"}), "expected int, got str 'text' at n"),
        (archive_from("n : int"), "the attribute 'n' of __torch__.M is missing"),
        (archive_from("n : int", [1]), "expected the attributes of __torch__.M"),
        (archive_from("n : Any", fields(n=instance("__torch__.N", {}))), "no source for its class"),
        (archive_from("n : Any", fields(n=b"c__torch__\nM\n)\x81")), "holds no state"),
        (
            archive_from("n : __torch__.T", others="class T(NamedTuple):\n  t : __torch__.T"),
            "itself",
        ),
        (archive_from("", others="print(1)"), "expected a class or a function"),
        (zipped({"constants.pkl": b").", "data.pkl": b"K\1."}), "expected a module"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_does_not_fit_its_source_is_refused(data, message):
    with pytest.raises(ivalue.Error, match=message):
        ivalue.load(data)


def test_mutated_source_gives_only_our_errors():
    generator, seeds, refused = random.Random(0), list(archive_source.seeds()), 0
    for _ in range(400):
        data = bytearray(generator.choice(seeds))
        at, other = generator.randrange(len(data)), generator.randrange(len(data))
        data[at : at + generator.randrange(4)] = data[other : other + generator.randrange(12)]
        try:
            archive_source.check(bytes(data))
        except ivalue.Error:
            refused += 1
    assert 0 < refused < 400
