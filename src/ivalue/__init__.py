"""PyTorch's value layer as a Python library that needs no PyTorch.

Each name is imported when it is first used, so a program pays only for the parts that it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ivalue import (
    display,
    stored,  # noqa: F401  (old pickles need it before they import anything else)
)

if TYPE_CHECKING:
    from ivalue import ir as ir, limits as limits, types as types, wire as wire
    from ivalue.api.comparing import diff as diff
    from ivalue.api.converting import convert as convert
    from ivalue.api.export_steps.report import Export as Export
    from ivalue.api.exporting import export as export
    from ivalue.api.inspecting import inspect as inspect
    from ivalue.api.loading import load as load, torch_load as torch_load
    from ivalue.api.nested_files import state_dict as state_dict
    from ivalue.api.opening import Checkpoint as Checkpoint, open as open
    from ivalue.api.saving import save as save
    from ivalue.api.summary.report import Summary as Summary
    from ivalue.api.torch_modules import to_torch as to_torch
    from ivalue.api.verification.verdict import Verdict as Verdict
    from ivalue.api.verifying import verify as verify
    from ivalue.calls.custom_classes import (
        classes as classes,
        custom_class as custom_class,
        custom_methods as custom_methods,
        get_custom_class as get_custom_class,
        is_custom_class as is_custom_class,
        make_custom_class as make_custom_class,
    )
    from ivalue.calls.dispatch import call as call, ops as ops
    from ivalue.calls.overloads import Operator as Operator, Overload as Overload
    from ivalue.calls.python_operators import operator as operator
    from ivalue.errors import (
        BindError as BindError,
        BorrowError as BorrowError,
        ConversionError as ConversionError,
        DependencyError as DependencyError,
        Error as Error,
        ExportError as ExportError,
        ForeignError as ForeignError,
        FormatError as FormatError,
        GraphError as GraphError,
        InvalidatedError as InvalidatedError,
        KindError as KindError,
        LimitError as LimitError,
        MissingFileError as MissingFileError,
        MissingOperatorError as MissingOperatorError,
        OperatorError as OperatorError,
        ParseError as ParseError,
        RegistrationError as RegistrationError,
        RemoteError as RemoteError,
        ScriptError as ScriptError,
        UnsupportedValueError as UnsupportedValueError,
        UsageError as UsageError,
        WireError as WireError,
    )
    from ivalue.exported.module import ExportedModule as ExportedModule
    from ivalue.formats.account import Part as Part
    from ivalue.formats.audit.findings import Finding as Finding
    from ivalue.kernels.support.seeding import manual_seed as manual_seed
    from ivalue.operators.schemas import Schema as Schema, parse_schema as parse_schema
    from ivalue.passes.differentiate.table import derivative as derivative
    from ivalue.runtime.methods import ScriptMethod as ScriptMethod
    from ivalue.runtime.module import ScriptModule as ScriptModule, ScriptObject as ScriptObject
    from ivalue.tensors.basics import Tensor as Tensor
    from ivalue.tensors.devices import Device as Device, Size as Size, Stream as Stream
    from ivalue.tensors.info import TensorInfo as TensorInfo, tensor_info as tensor_info
    from ivalue.tensors.nested import NestedTensor as NestedTensor
    from ivalue.tensors.quantized import QuantizedTensor as QuantizedTensor
    from ivalue.tensors.refs import TensorRef as TensorRef
    from ivalue.tensors.sparse import SparseTensor as SparseTensor
    from ivalue.tensors.storage import Storage as Storage
    from ivalue.tensors.tensor_record import UNDEFINED as UNDEFINED, MetaTensor as MetaTensor
    from ivalue.types.dtypes import (
        DType as DType,
        Layout as Layout,
        MemoryFormat as MemoryFormat,
        QScheme as QScheme,
    )
    from ivalue.types.kinds import Kind as Kind
    from ivalue.types.model import Type as Type
    from ivalue.types.parsing import parse_type as parse_type
    from ivalue.values.box import IValue as IValue, WeakIValue as WeakIValue
    from ivalue.values.cells import Borrow as Borrow, Cell as Cell
    from ivalue.values.class_registry import register as register
    from ivalue.values.diff.report import Difference as Difference
    from ivalue.values.foreign import Foreign as Foreign
    from ivalue.values.identity_dict import IdentityDict as IdentityDict
    from ivalue.values.objects import Capsule as Capsule, EnumValue as EnumValue, Object as Object
    from ivalue.values.plain_forms import to_plain as to_plain
    from ivalue.values.type_hints import to_type as to_type
    from ivalue.wire.codec import decode as decode, dumps as dumps, encode as encode, loads as loads

__version__ = "0.3.0"

import_module("ivalue.operators.build_lock")  # from here on, a fork waits for our lazy imports


def _summary_html(value: object) -> str:
    from ivalue.api.inspecting import inspect

    return inspect(value)._repr_html_()


display.summary_html = _summary_html

_PACKAGES = ("ir", "limits", "types", "wire")
_EXPORTS = {
    "errors": (
        "BindError",
        "BorrowError",
        "ConversionError",
        "DependencyError",
        "Error",
        "ExportError",
        "ForeignError",
        "FormatError",
        "GraphError",
        "InvalidatedError",
        "KindError",
        "LimitError",
        "MissingFileError",
        "MissingOperatorError",
        "OperatorError",
        "ParseError",
        "RegistrationError",
        "RemoteError",
        "ScriptError",
        "UnsupportedValueError",
        "UsageError",
        "WireError",
    ),
    "types.kinds": ("Kind",),
    "types.model": ("Type",),
    "types.parsing": ("parse_type",),
    "types.dtypes": ("DType", "Layout", "MemoryFormat", "QScheme"),
    "operators.schemas": ("Schema", "parse_schema"),
    "tensors.basics": ("Tensor",),
    "tensors.devices": ("Device", "Size", "Stream"),
    "tensors.info": ("TensorInfo", "tensor_info"),
    "tensors.nested": ("NestedTensor",),
    "tensors.quantized": ("QuantizedTensor",),
    "tensors.tensor_record": ("UNDEFINED", "MetaTensor"),
    "tensors.sparse": ("SparseTensor",),
    "tensors.storage": ("Storage",),
    "values.type_hints": ("to_type",),
    "values.box": ("IValue", "WeakIValue"),
    "values.cells": ("Borrow", "Cell"),
    "values.diff.report": ("Difference",),
    "values.plain_forms": ("to_plain",),
    "values.foreign": ("Foreign",),
    "values.identity_dict": ("IdentityDict",),
    "values.objects": ("Capsule", "EnumValue", "Object"),
    "values.class_registry": ("register",),
    "calls.dispatch": ("call", "ops"),
    "calls.overloads": ("Operator", "Overload"),
    "calls.python_operators": ("operator",),
    "passes.differentiate.table": ("derivative",),
    "calls.custom_classes": (
        "classes",
        "custom_class",
        "custom_methods",
        "get_custom_class",
        "is_custom_class",
        "make_custom_class",
    ),
    "kernels.support.seeding": ("manual_seed",),
    "wire.codec": ("decode", "dumps", "encode", "loads"),
    "runtime.methods": ("ScriptMethod",),
    "exported.module": ("ExportedModule",),
    "runtime.module": ("ScriptModule", "ScriptObject"),
    "api.converting": ("convert",),
    "api.exporting": ("export",),
    "api.export_steps.report": ("Export",),
    "api.loading": ("load", "torch_load"),
    "api.comparing": ("diff",),
    "api.inspecting": ("inspect",),
    "api.summary.report": ("Summary",),
    "api.nested_files": ("state_dict",),
    "api.opening": ("Checkpoint", "open"),
    "formats.account": ("Part",),
    "tensors.refs": ("TensorRef",),
    "api.torch_modules": ("to_torch",),
    "api.saving": ("save",),
    "api.verifying": ("verify",),
    "api.verification.verdict": ("Verdict",),
    "formats.audit.findings": ("Finding",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    # `import *` must not hide the built-in `open`, nor the standard library's `inspect`.
    __all__ = sorted({*_HOMES, *_PACKAGES} - {"inspect", "open"})

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return import_module(f"ivalue.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'ivalue' has no attribute {name!r}")
        from ivalue.values.collector import collector_paused

        with collector_paused():  # an import makes many objects and little garbage
            value = globals()[name] = getattr(import_module(f"ivalue.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted([*_HOMES, *_PACKAGES])
