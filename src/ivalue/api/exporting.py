"""`export`: write a TorchScript or `.pt2` model as ONNX."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ivalue.api.export_steps.report import Export
from ivalue.errors import (
    DependencyError,
    ExportError,
    GraphError,
    UsageError,
    describe,
    install_command,
)
from ivalue.runtime.methods import ScriptMethod
from ivalue.runtime.module import ScriptModule
from ivalue.storage.replacement import AnyPath, is_stream
from ivalue.storage.urls import is_url

if TYPE_CHECKING:
    from ivalue.api.export_steps.subjects import Dynamic, Example


def export(
    model: ScriptModule | ScriptMethod,
    dst: AnyPath,
    examples: Sequence[Example] | None = None,
    *,
    dynamic: Dynamic | None = None,
    rules: Mapping[str, Callable[..., Any]] | None = None,
    tolerance: float | None = None,
) -> Export:
    """Write a module, or one of its methods, as an ONNX file. The model is not changed.

    `examples` is a list of successive calls, each a tuple of arguments or a dict of them by name.
    A `.pt2` program needs none. Sizes that differ between them are dynamic, as are those in
    `dynamic`, such as `{"x": {0: "batch"}}`. `rules` says how to write operators, by name.

    The file takes its name only once it has given the model's results on ONNX Runtime, to within
    `tolerance` of each result's largest element and norm. Else ExportError is raised.
    """
    method = _method_of(model)
    if method.owner._code.tensors != "numpy":
        raise UsageError('expected a model that was loaded with tensors="numpy"')
    if not isinstance(dst, str | os.PathLike) or is_url(dst) or is_stream(dst):
        raise UsageError(f"expected the path of a file to export to, got {describe(dst)}")
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise DependencyError(f"exporting needs the extra onnx: {install_command('onnx')}")
    from ivalue.api.export_steps.pipeline import run_export

    try:
        return run_export(method, os.fsdecode(dst), examples, dynamic, rules or {}, tolerance)
    except GraphError as error:
        raise ExportError(f"the model cannot be written as ONNX: {error}") from None


def _method_of(model: Any) -> ScriptMethod:
    if isinstance(model, ScriptMethod):
        return model
    if not isinstance(model, ScriptModule):
        raise UsageError(f"expected a model that ivalue.load gave, got {describe(model)}")
    if model._definition.pre_hooks or model._definition.hooks:
        raise ExportError("the module has hooks; export `model.forward` to leave them out")
    return model.get_method("forward")
