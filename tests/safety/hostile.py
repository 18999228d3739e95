"""Files of at most a megabyte or two that ask for a great deal, each made by a function."""

import array
import decimal
import gzip
import io
import json
import pathlib
import pickle
import struct
import zipfile
from functools import partial

import numpy as np

from fuzz import exported_programs
from fuzz.archives import tar_of, zip_of
from fuzz.file_seeds import call, group, name
from tests.script.handwritten import archive_from, fields, forward_of, instance, zipped

NASTY = "../../\x1b[2J\x1b]0;x\x07\x9b\u202e\r\"'<b>{}%s\\"
"""Control codes, a direction mark, quotes, markup and a way out of a folder."""

STORED = 1 << 16
_LONG, _OFTEN = 1_000_000, 2200  # their product is past the cap on memory
_MANY = 15_000
_PUT, _GET = b"q\x00", b"h\x00"


def literal(value):
    """Return the instructions that push a value, with no use of the memo."""
    pickler = pickle.Pickler(file := io.BytesIO(), 3)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]


def listed(*parts):
    return b"](" + b"".join(parts) + b"e"


def mapping(*keys_and_values):
    return b"}(" + b"".join(keys_and_values) + b"u"


def checkpoint(body, compression=zipfile.ZIP_STORED, data=bytes(STORED)):
    records = {"data.pkl": b"\x80\x02" + body + b".", "data/0": data, "version": "3\n"}
    return zipped(records, compression)


def storage(kind="Float", size=4, location="cpu"):
    return group("storage", name(f"torch.{kind}Storage"), "0", location, STORED // size) + b"Q"


def rebuilt(what, *arguments):
    return call(f"torch._utils._rebuild_{what}", *arguments)


def view(shape, strides, *kind, bits=()):
    layout = literal(shape), literal(strides)
    return rebuilt("tensor_v2", storage(*kind), 0, *layout, False, None, *bits)


def longs(shape, strides):
    return view(shape, strides, "Long", 8)


def sparse(layout, shape, *parts):
    layout = call("torch.serialization._get_layout", f"torch.sparse_{layout}")
    return rebuilt("sparse_tensor", layout, group(*parts, call("torch.Size", literal(shape))))


def quantized(shape, strides, *mapping):
    mapping = group(*mapping or (name("torch.per_tensor_affine"), 0.5, 0))
    return rebuilt("qtensor", storage("QInt8", 1), 0, shape, strides, mapping, False, None)


def module(children, parameters=b"}"):
    state = literal("_parameters"), parameters, literal("_buffers"), b"}"
    return name("a.Net") + b")\x81" + mapping(*state, literal("_modules"), children) + b"b"


def doubled(leaf, pair, times=100):
    """Return a value with 2**times paths to `leaf`. `pair` holds what it is given twice."""
    gets = [b"h%c" % level for level in range(times + 1)]
    levels = (b"q%c0" % level + pair(gets[level]) for level in range(times))
    return leaf + b"".join(levels)


def _named_twice(part):
    return mapping(literal("a"), part, literal("b"), part)


def _state(dtype, shape, *rest):
    return group(1, literal(shape), literal(np.dtype(dtype)), False, *rest) + b"b"


def _hollow_array(dtype, shape, cls="numpy.ndarray"):
    empty = call("numpy.core.multiarray._reconstruct", name(cls), literal((0,)), "b")
    return empty + _state(dtype, shape, literal(b""))


def _masked(dtype, shape, data=b"C\0", mask=b"C\0", filler=None):
    classes = name("numpy.ma.MaskedArray"), name("numpy.ndarray")
    empty = call("numpy.ma.core._mareconstruct", *classes, literal((0,)), "b")
    return empty + _state(dtype, shape, data, mask, filler)


SMALL = view((2,), (1,))

_PAIRS = {
    "tuples": lambda part: group(part, part),
    "lists": lambda part: listed(part, part),
    "dicts": _named_twice,
    "calls": lambda part: call("a.f", part, part),
    "modules": lambda part: module(_named_twice(part)),
    "namespaces": lambda part: call("argparse.Namespace") + _named_twice(part) + b"b",
    "slices": lambda part: call("builtins.slice", part, part, None),
    "tensor attributes": lambda part: rebuilt(
        "parameter_with_state", SMALL, False, None, _named_twice(part)
    ),
}

_HEAVY = {
    "text": literal("x" * _LONG),
    "bytes": literal(b"x" * _LONG),
    "bytearray": literal(bytearray(_LONG)),
    "integer": literal(1 << 8000),
    "list of numbers": literal([1] * _MANY),
    "tuple of numbers": literal((1,) * _MANY),
    "set": literal(set(range(_MANY))),
    "size": call("torch.Size", literal((1,) * _MANY)),
    "decimal": literal(decimal.Decimal("7" * _LONG)),
    "path": literal(pathlib.PurePosixPath("x" * _LONG)),
    "array.array": literal(array.array("b", bytes(_LONG))),
    "NumPy text": literal(np.str_("x" * (_LONG // 4))),
    "array of text": literal(np.full(_LONG // 4, "x")),
    "masked array": literal(np.ma.array(np.zeros(_LONG // 16, "c16"), mask=True)),
    "record array": literal(np.zeros(_LONG // 500, "S250,S250").view(np.recarray)),
    "matrix": literal(np.zeros((1000, 1000), "i1").view(np.matrix)),
    "dtype": literal(np.dtype(",".join(["i1"] * 1000))),
    "class name": name("a." + "x" * _LONG),
    "tensor": view((STORED // 4,), (1,)),
    "tensor on a strange device": view((2,), (1,), "Float", 4, "x" * _LONG),
    "tensor of a subclass": call(
        "torch._tensor._rebuild_from_type_v2",
        name("torch._utils._rebuild_tensor_v2"),
        name("a." + "x" * _LONG),
        group(storage(), 0, literal((2,)), literal((1,)), False, None),
        b"}",
    ),
    "meta tensor": rebuilt(
        "meta_tensor_no_storage", name("torch.float32"), *[literal((1,) * _MANY)] * 2, False
    ),
}
_ONE_BYTE_OFTEN = {"names": [*map(str, range(500))], "formats": ["i1"] * 500, "offsets": [0] * 500}
_KEYS = "text", "bytes", "tuple of numbers", "path", "class name"

_BODIES = {
    **{f"doubled {kind}": doubled(SMALL, pair) for kind, pair in _PAIRS.items()},
    **{f"one {kind} many times": listed(it + _PUT, _GET * _OFTEN) for kind, it in _HEAVY.items()},
    **{
        f"one {kind} as many keys": listed(
            _HEAVY[kind] + _PUT, SMALL + b"q\x01", mapping(_GET, b"h\x01") * _OFTEN
        )
        for kind in _KEYS
    },
    "one text as the key at every level": (
        listed(
            literal("x" * 100_000) + _PUT, (b"}" + _GET) * 900 + listed(SMALL * 100) + b"s" * 900
        )
    ),
    "lists a million deep": b"]" * 10**6 + b"a" * (10**6 - 1),
    "tuples a million deep": b"N" + b"\x85" * 10**6,
    "marks a million deep": b"(" * 10**6 + b"N",
    "lists just within the depth": b"]" * 990 + SMALL + b"a" * 990,
    "tuples just within the depth": SMALL + b"\x85" * 990,
    "a key just within the depth": mapping(b"N" + b"\x85" * 990, SMALL),
    "calls just within the depth": name("a.f") + _PUT + _GET * 300 + SMALL + b"\x85R" * 301,
    "a list in itself": b"]" + _PUT + b"(" + _GET + SMALL + b"e",
    "an object that is its own state": name("a.B") + b")\x81" + _PUT + _GET + b"b",
    "a module that is its own child": b"}" + _PUT + literal("a") + module(_GET) + b"s",
    "a key that is a call of a tensor": mapping(call("a.f", SMALL), b"N"),
    "a huge range": call("builtins.range", 2**200),
    "a huge exponent": call("decimal.Decimal", "1e999999999999"),
    "a huge storage": group("storage", name("torch.FloatStorage"), "0", "cpu", 2**50) + b"Q",
    "a huge array of empty items": _hollow_array("V0", (2**40,)),
    "a huge empty array of text": _hollow_array("U1", (2**40, 0)),
    "a long empty array of text": _hollow_array("U1", (4_000_000, 0)),
    "many long empty arrays of text": listed(_hollow_array("U1", (20_000, 0)) * 200),
    "an array of text with many dimensions": literal(np.zeros((100_000, *[1] * 60), "S1")),
    "records whose fields overlap": literal(np.zeros(_LONG, _ONE_BYTE_OFTEN)),
    "a huge empty array": _hollow_array("f4", (2**40, 0)),
    "a huge empty matrix": _hollow_array("f4", (2**40, 0), "numpy.matrix"),
    "a matrix of three dimensions": _hollow_array("f4", (2**20, 2**20, 0), "numpy.matrix"),
    "huge empty records": _hollow_array("i1,i1", (2**40, 0), "numpy.recarray"),
    "a huge empty masked array": _masked("f4", (2**40, 0)),
    "a masked array of huge texts": _masked(f"U{2**28}", (0,)),
    "a huge text to fill a masked array": _masked(f"U{2**28}", (0,), filler="x"),
    "many masked arrays of long texts": listed(_masked(f"U{2**22}", (0,)) * 200),
    "a mask that is too short": _masked("i1", (2,), literal(b"ab"), literal(b"\1")),
    "a mask of other bytes": _masked("i1", (2,), literal(b"ab"), literal(b"\2\xff")),
    "a filler that does not fit": _masked("i1", (0,), filler=literal(2**70)),
    "an expanded filler": _masked("f4", (0,), filler=view((2**40,), (0,))),
    "many masked arrays": listed(_masked("f4", (0,)) * 200),
    "a zone that is a path": call("zoneinfo.ZoneInfo", "../../../etc/hostname"),
    "a huge empty tensor": view((2**40, 0), (1, 1)),
    "a huge meta tensor": rebuilt(
        "meta_tensor_no_storage", name("torch.float32"), literal((2**60,)), literal((1,)), False
    ),
    "an expanded tensor": view((2**40,), (0,)),
    "an expanded conjugate": view((2**40,), (0,), "ComplexFloat", 8, bits=[{"conj": True}]),
    "many expanded tensors": listed(view((2**25,), (0,)) * 500),
    "a view that overlaps itself": view((2**12,) * 4, (1,) * 4),
    "a view of 40 short dimensions": view((2,) * 40, (1,) * 40),
    "a view of 25 short dimensions": view((2,) * 25, (1,) * 25),
    "many views with gaps": listed(*(view((40, 40), (n, 401 - n)) for n in range(1, 400))),
    "a huge sparse tensor": sparse("coo", (2**30, 2**30), longs((2, 1), (1, 1)), longs((1,), (1,))),
    "many large sparse tensors": listed(
        sparse("coo", (2**24,), longs((1, 1), (1, 1)), longs((1,), (1,))) * 200
    ),
    "expanded sparse indices": sparse(
        "coo", (4,), longs((1, 2**40), (0, 0)), longs((2**40,), (0,))
    ),
    "expanded sparse rows": sparse(
        "csr", (2**40, 1), longs((2**40 + 1,), (0,)), longs((0,), (1,)), longs((0,), (1,))
    ),
    "an expanded quantized tensor": quantized(literal((2**40,)), literal((0,))),
    "many expanded quantized tensors": listed(quantized(literal((2**25,)), literal((0,))) * 200),
    "an expanded nested tensor": rebuilt(
        "nested_tensor", longs((1,), (1,)), *[longs((2**40, 1), (0, 0))] * 2, longs((2**40,), (0,))
    ),
    "a long nested tensor": rebuilt(
        "nested_tensor",
        longs((1,), (1,)),
        *[longs((400_000, 1), (0, 0))] * 2,
        longs((400_000,), (0,)),
    ),
    "names with control codes": mapping(
        literal(NASTY + "\n\ud800"),
        SMALL,
        literal("class"),
        call("this." + NASTY.replace(".", ""), NASTY),
        literal("rest"),
        listed(literal(pathlib.PurePosixPath(NASTY)), literal(np.zeros(1, [(NASTY, "i1")]))),
        literal("device"),
        view((2,), (1,), "Float", 4, NASTY),
    ),
    "a tensor named with control codes": mapping(literal(NASTY), SMALL),
    "calls of real functions": listed(
        call("os.mkdir", "made"), call("builtins.open", "made", "w"), name("this.s")
    ),
}


def _overlapping_records():
    """Many names in the directory, all for the bytes of one record."""
    with zipfile.ZipFile(file := io.BytesIO(checkpoint(SMALL)), "a") as archive:
        record = archive.getinfo("model/data/0")
        for number in range(1, 3000):
            archive.writestr(f"model/data/{number}", b"")
            for field in "header_offset", "file_size", "compress_size", "CRC":
                setattr(archive.filelist[-1], field, getattr(record, field))
    return file.getvalue()


def _deflated(body):
    return checkpoint(body, zipfile.ZIP_DEFLATED)


def _safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def _entry(shape, end):
    return {"dtype": "U8", "shape": shape, "data_offsets": [0, end]}


def _legacy(body, count):
    start = (pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    keys = pickle.dumps(["0"], 2)
    return b"".join([*start, b"\x80\x02", body, b".", keys, struct.pack("<q", count)])


def _doubled_calls(times=60):
    methods = (
        f"def m{n}(self, x: int) -> int:\n  return (self).m{n + 1}((self).m{n + 1}(x, ), )\n"
        for n in range(times)
    )
    ends = f"def m{times}(self, x: int) -> int:\n  return x\n"
    return archive_from(
        "".join(methods) + ends + "def forward(self, x: int) -> int:\n  return (self).m0(x, )"
    )


def _doubled_script_modules(times=60):
    classes = "".join(
        f"class C{n + 1}(Module):\n  __parameters__ = []\n"
        f"  a : __torch__.C{n}\n  b : __torch__.C{n}\n"
        for n in range(times)
    )
    body = instance("__torch__.C0", fields(w=SMALL))
    for n in range(times):
        body = instance(f"__torch__.C{n + 1}", fields(a=body + b"q%c" % n, b=b"h%c" % n))
    source = 'class C0(Module):\n  __parameters__ = ["w", ]\n  w : Tensor\n' + classes
    records = {"code/__torch__.py": source, "constants.pkl": b"\x80\x02).", "version": "10\n"}
    return zipped(records | {"data.pkl": b"\x80\x02" + body + b".", "data/0": bytes(STORED)})


def _wrapped(data, wrap, times):
    for _ in range(times):
        data = wrap(data)
    return data


def _fanned(data):
    return zip_of({f"{n}.zip": data for n in range(16)}, zipfile.ZIP_DEFLATED)


def _gzipped_twice(data):
    return gzip.compress(gzip.compress(data))


def _pickle_of_nothing(size):
    return b"\x80\x02" + b"N0" * (size // 2) + b"N."


def _program(**fields):
    return exported_programs.archive(exported_programs.program() | fields)


def _program_with(old, new):
    """Replace one value wherever it stands in the JSON of a small program."""
    text = json.dumps(exported_programs.program()).replace(json.dumps(old), json.dumps(new))
    return exported_programs.archive(json.loads(text))


_ESCAPED = "".join(f"\\{byte:03o}" for byte in NASTY.encode())

FILES = {
    **{case: partial(checkpoint, body) for case, body in _BODIES.items()},
    "overlapping records": _overlapping_records,
    "a deflated pickle of empty lists": lambda: _deflated(listed(b"]" * 20_000_000)),
    "a deflated pickle of nothing": lambda: _deflated(b"N0" * 10_000_000 + b"N"),
    "a record named with control codes": lambda: zipped(
        {"data.pkl": b"\x80\x02N.", "version": "3\n", NASTY: "x"}
    ),
    "legacy: a huge storage": lambda: _legacy(
        group("storage", name("torch.FloatStorage"), "0", "cpu", 2**40, None) + b"Q", 2**40
    ),
    "safetensors: a huge header": lambda: struct.pack("<Q", 2**40) + b"{}",
    "safetensors: a huge tensor": lambda: _safetensors({"a": _entry([2**40], 2**40)}),
    "safetensors: a million deep": lambda: _safetensors(b'{"a":' + b"[" * 10**6),
    "safetensors: a long shape": lambda: _safetensors({"a": _entry([2**62] * 50_000 + [0], 0)}),
    "safetensors: overlapping tensors": lambda: _safetensors(
        {str(n): _entry([STORED], STORED) for n in range(3000)}, bytes(STORED)
    ),
    "safetensors: control codes": lambda: _safetensors(
        {"__metadata__": {NASTY: NASTY + "\ud800"}, NASTY: _entry([1], 1)}, b"\0"
    ),
    "archive: zips in zips": lambda: _wrapped(checkpoint(b"N"), lambda x: zip_of({"a": x}), 500),
    "archive: gzip in gzip": lambda: _wrapped(checkpoint(b"N"), gzip.compress, 500),
    "archive: sixteen times over at each level": lambda: _wrapped(checkpoint(b"N"), _fanned, 6),
    "archive: endless zeros": lambda: gzip.compress(
        gzip.compress(b"\x80\x02") + gzip.compress(bytes(1 << 20)) * 10_000
    ),
    "archive: a compressed pickle of nothing": lambda: _gzipped_twice(_pickle_of_nothing(1 << 24)),
    "archive: many small pickles of nothing": lambda: gzip.compress(
        tar_of({str(n): _pickle_of_nothing(400_000) for n in range(100)})
    ),
    "archive: many links to one member": lambda: gzip.compress(
        tar_of({"a": checkpoint(b"N", data=bytes(1 << 22))} | {str(n): "a" for n in range(3000)})
    ),
    "archive: links in a circle and out": lambda: tar_of({"a": "b", "b": "a", "c.pt": "/dev/zero"}),
    "archive: a deep folder": lambda: zip_of({"a/" * 30_000 + "b": checkpoint(b"N")}),
    "archive: a way out": lambda: tar_of({NASTY: checkpoint(SMALL), "/" + NASTY + "x": b"x"}),
    "index: a million deep": lambda: b'{"weight_map":' + b"[" * 10**6,
    "index: its own shard": lambda: json.dumps({"weight_map": {"a": "in"}}).encode(),
    "index: a way out": lambda: json.dumps({"weight_map": {"a": NASTY}}).encode(),
    "program: a tower of powers": lambda: _program(guards_code=["9**9**9**9 > 0"]),
    "program: a million brackets": lambda: _program(guards_code=["(" * 10**6]),
    "program: a long sum": lambda: _program(guards_code=["1" + "+1" * 40_000]),
    "program: many guards": lambda: _program(guards_code=[f"{n} > -1" for n in range(_MANY)]),
    "program: a deep weight": lambda: _program_with("fc.total", "a." * 100_000),
    "program: control codes in a name": lambda: _program_with("x", NASTY),
    "program: control codes in a target": lambda: _program_with("_operator.gt", NASTY),
    "program: control codes in a guard": lambda: _program(guards_code=[NASTY]),
    "program: a huge weight": lambda: exported_programs.archive(
        exported_programs.program(),
        exported_programs.weight_entry() | {"tensor_meta": exported_programs.layout(2**40)},
    ),
    "script: a million brackets": lambda: forward_of("x: int) -> int", "return " + "(" * 10**6),
    "script: a long chain": lambda: forward_of("x: int) -> int", "return x" + " + x" * 20_000),
    "script: a deep type": lambda: archive_from("a : " + "List[" * 10**5 + "int" + "]" * 10**5),
    "script: doubled tuple types": lambda: forward_of(
        "x: int) -> Any", *["x = (x, x)"] * 60, "return x"
    ),
    "script: doubled calls": _doubled_calls,
    "script: doubled modules": _doubled_script_modules,
    "script: a doubled attribute": lambda: archive_from(
        "a : Any", fields(a=doubled(b"N", _PAIRS["tuples"]))
    ),
    "script: a doubled typed attribute": lambda: archive_from(
        "a : " + "List[" * 51 + "int" + "]" * 51, fields(a=doubled(b"]", _PAIRS["lists"], 50))
    ),
    "script: endless loading": lambda: archive_from(
        "def __setstate__(self, n: int) -> NoneType:\n  while True:\n    pass\n  return None", 1
    ),
    "script: control codes": lambda: archive_from(
        f'__annotations__["{_ESCAPED}"] = int\n'
        f'def forward(self, x: str="{_ESCAPED}") -> Tuple[str, int]:\n'
        f'  return ("{_ESCAPED}\x1b", getattr(self, "{_ESCAPED}"))',
        {NASTY: 1},
    ),
}
