"""Small messages and texts that ask for a great deal."""

from functools import partial

from tests.safety.hostile import NASTY
from tests.wire.messages import message, record, tensor


def _doubled(tag, times=100):
    return [[tag, 0], *([tag, record(at), record(at)] for at in range(times))]


def _over_one_block(*records, arrays):
    return message(*records, arrays=arrays, blocks=[4096], buffers=[bytes(4096)])


def _view(element, shape, stride):
    return [element, shape, 0, 0, [stride] * len(shape)]


def _all(count):
    return ["list", *map(record, range(count))]


MESSAGES = {
    "deep records": lambda: message(["list"], *(["list", record(at)] for at in range(100_000))),
    "arrays a million deep": lambda: message(b"\x92\xa5value" + b"\x91" * 10**6 + b"\x00"),
    "a huge array": lambda: message(b"\x92\xa5value\xdd\xff\xff\xff\xff"),
    "nested huge arrays": lambda: message(b"\x92\xa5value" + b"\xdd\x0f\xff\xff\xff" * 200),
    "a huge map": lambda: message(b"\x92\xa5value\xdf\x7f\xff\xff\xff"),
    "a huge array in the header": lambda: [
        b"\x89IVW\1\0\0\0\6\0\0\0\0\0\0\0\x95\xdd\xff\xff\xff\xff"
    ],
    "doubled tuples": lambda: message(*_doubled("tuple")),
    "doubled deques": lambda: message(
        ["list"], *(["deque", None, record(at), record(at)] for at in range(100))
    ),
    "a doubled key": lambda: message(*_doubled("tuple"), ["set", record(100)]),
    "a doubled IValue": lambda: message(
        *_doubled("list", 50),
        ["type", "List[" * 51 + "int" + "]" * 51],
        ["ivalue", record(51), record(50)],
    ),
    "a doubled cell": lambda: message(*_doubled("list"), ["cell", record(100), 0]),
    "many cells of one list": lambda: message(
        ["value", [[]] * 20_000], *(["cell", record(0), n] for n in range(5000)), _all(5001)
    ),
    "one text many times": lambda: message(["value", "x" * 10**5], ["list", *[record(0)] * 10**4]),
    "an expanded tensor": lambda: _over_one_block(
        ["value", tensor(0)], arrays=[_view("numpy.float32", [2**40], 0)]
    ),
    "a view that overlaps itself": lambda: _over_one_block(
        ["value", tensor(0)], arrays=[_view("numpy.uint8", [1000] * 4, 1)]
    ),
    "a reversed view that overlaps itself": lambda: _over_one_block(
        ["value", tensor(0)], arrays=[_view("numpy.uint8", [1000] * 4, -1)]
    ),
    **{
        f"many expanded {tag} records": lambda tag=tag, first=first: _over_one_block(
            *[[tag, *first, tensor(0)]] * 100, _all(100), arrays=[_view("raw.uint8", [2**27], 0)]
        )
        for tag, first in (("bytes", ()), ("bytearray", ()), ("storage", (None, "cpu")))
    },
    "a huge table": lambda: message(["numpy_dtype", "|O"], ["object_array", record(0), [2**40]]),
    "a huge seed pool": lambda: message(["seed_sequence", 1, [], 2**30, 0]),
    "a zone that is a path": lambda: message(["zone", "../../../etc/hostname"]),
    "an unknown class": lambda: message(["instance", "this." + NASTY, None]),
    "an unknown tag": lambda: message([NASTY]),
}


def _graph(*lines, inputs="%x : int"):
    return f"graph({inputs}):\n" + "".join(f"  {line}\n" for line in lines) + "  return (%x)"


def _nested_branches(depth):
    opened = "= prim::If(%c)\n block0():\n" * depth
    return _graph(opened + " -> ()\n block1():\n -> ()\n" * depth, inputs="%x : int, %c : bool")


def _nested(opening, closing, inner="int", depth=200_000):
    return opening * depth + inner + closing * depth


TYPES = {
    "deep lists": partial(_nested, "List[", "]"),
    "deep tuples": partial(_nested, "(", ")"),
    "deep suffixes": partial(_nested, "", "[]?"),
    "a wide union": lambda: f"Union[{', '.join(f'__torch__.C{n}' for n in range(10_000))}]",
    "a huge list": lambda: f"int[{2**60}]",
    "long digits": lambda: f"int[{'9' * 10**6}]",
    "control codes": lambda: NASTY,
}
SCHEMAS = {
    **{case: lambda make=make: f"a::b({make()} x=1) -> ()" for case, make in TYPES.items()},
    "a deep default": lambda: f"a::b(int[] x={_nested('[', ']', '1')}) -> ()",
    "many arguments": lambda: f"a::b({', '.join(f'int x{n}' for n in range(10_000))}) -> ()",
    "an open string": lambda: 'a::b(str x="' + "\\\\" * 10**5,
}
GRAPHS = {
    **{case: lambda make=make: _graph(inputs=f"%x : {make()}") for case, make in TYPES.items()},
    "deep branches": partial(_nested_branches, 20_000),
    "branches just within the depth": partial(_nested_branches, 990),
    "a deep constant": lambda: _graph(f"%y : int[] = prim::Constant[value={_nested('[', ']')}]()"),
    "a huge tensor": lambda: _graph(f"%y : Float({2**40}) = prim::Constant[value={{1}}]()"),
    "a huge product": lambda: _graph(
        f"%n : int = prim::Constant[value={2**40}]()",
        "%l : int[] = prim::ListConstruct(%n)",
        "%y : int[] = aten::mul(%l, %n)",
    ),
    "doubled strings": lambda: _graph(
        '%s0 : str = prim::Constant[value="ab"]()',
        *(f"%s{n + 1} : str = aten::add(%s{n}, %s{n})" for n in range(60)),
    ),
}
