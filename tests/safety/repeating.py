"""Jobs to do many times over, and what the process holds afterwards."""

import contextlib
import functools
import gc
import io
import itertools
import os
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np

import ivalue
from fuzz.file_seeds import call, name
from tests.safety.hostile import SMALL, checkpoint, listed, literal, mapping, rebuilt, view
from tests.script.handwritten import archive_from, instance
from tests.wire.messages import message, record

_LRU_CACHE = type(functools.cache(len))


def _refused(function, *arguments):
    with contextlib.suppress(ivalue.Error):
        function(*arguments)
        raise AssertionError("bad input was accepted")


def _with_new_names(number):
    """Return a file whose classes, types, devices and dtypes no earlier one has named."""
    return checkpoint(
        listed(
            name(f"module{number}.Class{number}"),
            call("torch.jit._pickle.restore_type_tag", b"]", f"List[__torch__.C{number}]"),
            view((2,), (1,), "Float", 4, f"device{number}"),
            literal(np.zeros(1, [(f"field{number}", "i1")])),
        )
    )


def _script(number=0):
    members = f"def forward(self, x: Tensor) -> Tensor:\n  return ops.n{number}.f{number}(x)"
    return archive_from(members, others=f"class T{number}(NamedTuple):\n  a{number} : int")


def _run_new_script(number):
    _refused(ivalue.load(_script(number)), np.ones(2))


def _new_message(number):
    text = f"NamedTuple<__torch__.T{number}: a{number}: int>"
    records = ["type", text], ["named_tuple", f"__torch__.T{number}", f"a{number}", 1]
    return message(*records, ["list", record(0), record(1)])


def jobs(folder):
    """Return functions of no arguments by name. Their files go into `folder`."""
    sound, cut, flat = (Path(folder, each) for each in ("sound.pt", "cut.pt", "flat.safetensors"))
    parameter = rebuilt("parameter", SMALL, True, None)
    sound.write_bytes(
        checkpoint(mapping(literal("w"), parameter, literal("o"), instance("a.B", {})))
    )
    cut.write_bytes(sound.read_bytes()[:-30])
    x, numbers = np.ones(4, np.float32), itertools.count()
    ivalue.save({"x": x}, flat)
    frames = ivalue.encode({"x": x, "more": [ivalue.IValue([1]), ivalue.load(sound)]})
    model = ivalue.load(
        archive_from("def forward(self, x: Tensor) -> Tensor:\n  return torch.relu(x)")
    )
    return {
        "load": lambda: ivalue.load(sound),
        "load with mmap": lambda: ivalue.load(sound, mmap=True),
        "load of safetensors": lambda: ivalue.load(flat),
        "refused load": lambda: _refused(ivalue.load, cut),
        "save": lambda: ivalue.save({"x": x}, io.BytesIO()),
        "operator call": lambda: ivalue.ops.aten.add(x, x),
        "refused call": lambda: _refused(ivalue.ops.aten.relu, "x"),
        "model call": lambda: model(x),
        "decode": lambda: ivalue.decode(frames),
        "refused decode": lambda: _refused(ivalue.decode, frames[:-1]),
        "load of new names": lambda: ivalue.load(_with_new_names(next(numbers)), typed=True),
        "decode of new names": lambda: ivalue.decode(_new_message(next(numbers))),
        "script of new names": lambda: _run_new_script(next(numbers)),
    }


def _holdings():
    """Return the number of objects that this process has allocated, and of its descriptors."""
    for module in _library():
        for value in vars(module).values():
            # A cache of bounded size is no leak, however long it takes to fill.
            if isinstance(value, _LRU_CACHE) and value.cache_info().maxsize:
                value.cache_clear()
    sys._clear_type_cache()  # the interpreter's own, which keeps a few thousand names
    while gc.collect():
        pass
    return sys.getallocatedblocks(), len(os.listdir("/dev/fd"))


def growth(job, rounds):
    """Return how many objects and descriptors `rounds` calls of `job` leave behind."""
    held = []
    for count in 300, rounds:
        for _ in range(count):
            job()
        held.append(_holdings())
    return [after - before for before, after in zip(*held, strict=True)]


def _library():
    return [module for name, module in list(sys.modules.items()) if name.startswith("ivalue")]


def tables():
    """Return the size of each unbounded container that a module of the library holds."""
    gc.collect()
    return {
        f"{module.__name__}.{key}": len(value)
        for module in _library()
        for key, value in vars(module).items()
        if type(value) in (dict, OrderedDict, list, set) and not key.startswith("__")
    }
