"""The two parts of the onnx package that are used: its messages, and its schemas and checker.

`import onnx` also imports ml_dtypes, which takes half as long as the rest of a small export. So
the two are loaded by themselves, unless the program has imported the package.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING, Any


def _part(name: str) -> Any:
    if name in sys.modules:
        return sys.modules[name]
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

# A later `import onnx` must find this one, since an extension is set up only once.
_NATIVE = "onnx.onnx_cpp2py_export"
_native = sys.modules.setdefault(_NATIVE, _part(_NATIVE))
schemas, checker = _native.defs, _native.checker
CHECKER_ERRORS = checker.ValidationError, _native.shape_inference.InferenceError

__all__ = ["CHECKER_ERRORS", "checker", "messages", "schemas"]
