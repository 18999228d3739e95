"""The two parts of the onnx package that are used: its messages, and its schemas and checker.

`import onnx` also imports ml_dtypes, which takes half as long as the rest of a small export. So
the two are loaded by themselves, unless the program has imported the package.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any


def _part(name: str) -> Any:
    if "onnx" in sys.modules:
        return import_module(name)
    package = find_spec("onnx")
    spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return import_module(name)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


if TYPE_CHECKING:
    import onnx.onnx_ml_pb2 as messages
else:
    messages = _part("onnx.onnx_ml_pb2")


class _Loaded(MetaPathFinder, Loader):
    """Gives an extension, which is set up only once, to a later `import onnx`.

    Were it in `sys.modules` instead, it would not become an attribute of the package.
    """

    def __init__(self, module: ModuleType) -> None:
        self._module, self._spec = module, module.__spec__

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == self._module.__name__ else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


_native = _part("onnx.onnx_cpp2py_export")
if "onnx" not in sys.modules:
    sys.modules.pop(_native.__name__, None)
    sys.meta_path.insert(0, _Loaded(_native))
schemas, checker = _native.defs, _native.checker
CHECKER_ERRORS = checker.ValidationError, _native.shape_inference.InferenceError

__all__ = ["CHECKER_ERRORS", "checker", "messages", "schemas"]
