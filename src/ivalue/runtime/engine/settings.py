"""The engine that a module was loaded with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from ivalue.errors import DependencyError, UsageError, brief, install_command
from ivalue.runtime.module import ScriptObject
from ivalue.stored import stable_name
from ivalue.values.tree.structure import contents

if TYPE_CHECKING:
    from ivalue.ir.graph import Graph
    from ivalue.ir.linking import Linker
    from ivalue.operators.kernel_table import Function

Provider = str | tuple[str, Mapping[str, Any]]


@stable_name()
class OnnxRuntime(NamedTuple):
    threads: int | None
    providers: tuple[tuple[str, dict[str, Any]], ...]

    def require(self) -> None:
        """Raise unless this process can run on it. A pickle may come from another machine."""
        if not (find_spec("onnx") and find_spec("onnxruntime")):
            raise DependencyError(f"this engine needs the extra onnx: {install_command('onnx')}")
        from ivalue.backends.onnx.sessions import require_providers

        require_providers([name for name, _ in self.providers])

    def function(self, graph: Graph, linker: Linker) -> Function:
        self.require()
        from ivalue.runtime.engine.dispatcher import Dispatcher

        return Dispatcher(graph, linker, self).run

    def take_over(self, loaded: Any) -> None:
        """Make the modules in a value that has just been loaded run on this engine."""
        modules = [it for it in contents(loaded) if isinstance(it, ScriptObject)]
        if not modules:
            raise UsageError("an engine is for TorchScript and .pt2 models, and this is neither")
        for module in modules:
            module._code.engine = self


def chosen_engine(
    engine: str, threads: int | None, providers: Sequence[Provider] | None, tensors: str
) -> OnnxRuntime | None:
    """Check the options of `load`. None stands for the kernels of `tensors`."""
    if engine not in ("numpy", "onnxruntime"):
        raise UsageError(f'expected engine="numpy" or "onnxruntime", got {brief(engine)}')
    if engine == "numpy":
        if threads is not None or providers is not None:
            raise UsageError("threads and providers are options of the engine onnxruntime")
        return None
    if tensors != "numpy":
        raise UsageError("the engine onnxruntime keeps and returns NumPy arrays, not torch tensors")
    if threads is not None and (type(threads) is not int or not 0 < threads <= 1024):
        raise UsageError(f"expected from 1 to 1024 threads, got {brief(threads)}")
    listed = ["CPUExecutionProvider"] if providers is None else providers
    if not isinstance(listed, list | tuple) or not listed:
        raise UsageError(f"expected a list of providers, got {brief(providers)}")
    chosen = OnnxRuntime(threads, tuple(map(_with_options, listed)))
    chosen.require()
    return chosen


def _with_options(provider: Any) -> tuple[str, dict[str, Any]]:
    match provider:
        case str():
            return provider, {}
        case (str(name), Mapping() as options):
            return name, dict(options)
    raise UsageError(f"expected a provider's name, or that and its options, got {brief(provider)}")
