"""Write a module as an archive that `torch.jit.load` reads. Its source goes back unchanged."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

import numpy as np

from ivalue.errors import UnsupportedValueError
from ivalue.formats.picklers.libtorch_pickler import Fields, LibtorchPickler
from ivalue.formats.zip.writer import ZipWriter
from ivalue.runtime import weights
from ivalue.runtime.instances import instances_in
from ivalue.runtime.module import ScriptModule, ScriptObject
from ivalue.runtime.restoring import SAVED_STATE, BoundedRunner, is_absent_instance, is_unrestored
from ivalue.script.archive_objects import DEBUG_SUFFIX
from ivalue.script.code import Code
from ivalue.script.loading import EXTRA_FOLDER
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.tensors.info import set_tensor_info, tensor_info
from ivalue.values.box import IValue
from ivalue.values.foreign import Foreign
from ivalue.values.objects import Object
from ivalue.values.tree.structure import reachable

_VERSION_MOVED_IN = 8


def write_module(module: ScriptModule, archive: ZipWriter, keep_foreign: bool) -> None:
    """Add all the records of a module to `archive`."""
    code = module._code
    if not isinstance(code, Code):
        raise UnsupportedValueError(f"{module!r} has no TorchScript source to save")
    found = weights.contents([module, code.constants])
    # An instance of a C++ class is data for that class, and no call, so it always goes back.
    foreign = reachable([value for value in found if isinstance(value, Foreign)])
    if not keep_foreign:
        keep_foreign = all(is_absent_instance(v) for v in foreign if isinstance(v, Foreign))
    state = _States(found, BoundedRunner(code))
    for name, content in module.extra_files.items():
        if not isinstance(name, str) or not isinstance(content, str | bytes):
            raise UnsupportedValueError("an extra file needs a name, and text or bytes")
        archive.add(EXTRA_FOLDER + name, content.encode() if isinstance(content, str) else content)
    for name, value in ("data", module), ("constants", tuple(code.constants)):
        with ExitStack() as borrows:
            pickler = LibtorchPickler(borrows, keep_foreign, object_state=state.of)
            pickler.dump(value).write(archive, name)
    for qualifier, file in code.files.items():
        name = f"code/{qualifier.replace('.', '/')}.py"
        archive.add(name, file.text.encode("latin-1"))
        if file.debug_record:
            archive.add(name + DEBUG_SUFFIX, file.debug_record)
    folder = ".data/" if code.version >= _VERSION_MOVED_IN else ""
    archive.add(f"{folder}version", b"%d\n" % code.version)
    archive.add("byteorder", sys.byteorder.encode())


class _States:
    """Gives the state of each object, with gradients required where they were when it was read."""

    def __init__(self, found: list[Any], runner: BoundedRunner) -> None:
        self._runner = runner
        trainable = [
            vars(owner).get(name) for owner in instances_in(found) for name in owner._trainable
        ]
        self._marked = weights.substitution({id(t): _requiring_grad(t) for t in trainable})

    def of(self, instance: Object) -> Any:
        if not isinstance(instance, ScriptObject):
            raise UnsupportedValueError(f"the archive does not define {instance!r}")
        definition, attributes = instance._definition, vars(instance)
        if is_unrestored(instance):
            declared = definition.methods["__setstate__"].parameters[-1].type
            return self._boxed(declared, attributes[SAVED_STATE])
        if (getter := definition.methods.get("__getstate__")) is not None:
            return self._boxed(getter.result, self._runner.run(getter, instance))
        if lacking := [name for name in definition.attributes if name not in attributes]:
            raise UnsupportedValueError(f"{instance!r} was never given its {lacking[0]!r}")
        types = definition.attributes.items()
        return Fields({name: self._boxed(declared, attributes[name]) for name, declared in types})

    def _boxed(self, declared: Any, value: Any) -> IValue:
        return IValue.wrap(declared, self._marked(value))


def _requiring_grad(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray) and tensor.dtype.kind not in "biu":
        set_tensor_info(view := tensor.view(), tensor_info(tensor)._replace(requires_grad=True))
        return view
    if is_torch_tensor(tensor) and (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.detach().requires_grad_()
    return tensor
