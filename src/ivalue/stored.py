"""The names by which Python's pickles refer to our classes and functions.

A pickle holds the module and the name of everything that it calls, so both are part of the stored
format. New pickles name a public package or this module, and code is free to move behind them.
Each name keeps its arguments for ever.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

# What pickles find in this module, by where it is defined today.
_DEFINED_IN = {
    "ivalue.calls.overloads": "find_operator find_overload",
    "ivalue.exported.code": "ExportedCode",
    "ivalue.ir.pickling": "rebuilt",
    "ivalue.kernels.support.packed": "MobileConv MobileLinear MobileTransposedConv PackedCell "
    "PackedConv2d PackedConv3d PackedEmbedding PackedLinear",
    "ivalue.api.torch_nn.shared_functions": "TorchCode",
    "ivalue.api.torch_nn.modules": "_empty_module",
    "ivalue.api.torch_nn.nesting": "NestedCode",
    "ivalue.script.code": "Code",
    "ivalue.runtime.engine.settings": "OnnxRuntime",
    "ivalue.runtime.module": "new_object",
    "ivalue.script.syntax": "SourceFile",
    "ivalue.tensors.saved_info": "with_info",
    "ivalue.types.schema": "FunctionSchema",
    "ivalue.types.size_parsing": "parse_size",
    "ivalue.types.symbols": "Symbol",
    "ivalue.values.cells": "Group",
    "ivalue.values.diff.report": "Differences Total",
    "ivalue.values.objects": "_set_attributes make_named_tuple",
    "ivalue.values.foreign": "_set_slots",
    "ivalue.values.tree.pickling": "_as_torch _blank _last _record _root _set_state _view",
}
_HOMES = {name: module for module, names in _DEFINED_IN.items() for name in names.split()}

# The modules that the pickles of version 0.2.0 name, by package.
_FORMER_MODULES = {
    "calls": "overloads schemas",
    "ir": "attributes locations pickling",
    "kernels": "packed",
    "script": "code module syntax",
    "tensors": "devices info nested placing quantized records sparse storage",
    "types": "dtypes kinds model schema symbols",
    "values": "box cells differences foreign identity_dict objects pickling",
}


def stable_name(module: str = __name__) -> Callable[[T], T]:
    """Make pickles look for the decorated class or function in `module`, which must offer it."""

    def rename(named: T) -> T:
        named.__module__ = module
        return named

    return rename


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def _find_anywhere(name: str) -> Any:
    if not name.startswith("__"):
        for module in __name__, "ivalue", "ivalue.types", "ivalue.ir":
            if (found := getattr(import_module(module), name, None)) is not None:
                return found
    raise AttributeError(name)


class _FormerModules:
    """Stands in for the modules of 0.2.0 that are gone. Python asks it after all other finders."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        match name.split("."):
            case "ivalue", package, module if module in _FORMER_MODULES.get(package, "").split():
                return ModuleSpec(name, self)  # type: ignore[arg-type]  # `Loader` is slow to import
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find_anywhere


sys.meta_path.append(_FormerModules())
