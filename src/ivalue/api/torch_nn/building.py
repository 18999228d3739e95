"""Copy a loaded model into torch modules."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch

from ivalue.api.torch_nn.modules import FLAT_WEIGHTS, ConvertedModule, module_class
from ivalue.api.torch_nn.nesting import NestedCode, Path
from ivalue.api.torch_nn.shared_functions import PRIVATE, RESERVED, TorchCode
from ivalue.api.torch_nn.ties import Tied
from ivalue.errors import UnsupportedValueError, brief
from ivalue.exported.module import ExportedModule
from ivalue.runtime import weights
from ivalue.runtime.code import ModelCode
from ivalue.runtime.definitions import ClassDefinition
from ivalue.runtime.module import ScriptModule
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import is_torch_tensor, to_torch
from ivalue.tensors.tensor_record import UNDEFINED, TensorRecord
from ivalue.types.model import ClassType
from ivalue.values.tree.structure import Rebuilder, contents
from ivalue.values.tree.walker import Visit, at_once

# torch.fx writes the names of submodules and weights between quotes, as they are.
_UNSAFE_IN_SOURCE = re.compile(r"""["'\\.]""")


def converted(model: ScriptModule) -> ConvertedModule:
    """Return the torch module of a model."""
    tree, source = model._own_tree(), model._code
    tree.prepare(model)
    if tree.obstacle is not None:
        raise tree.obstacle
    if isinstance(model, ExportedModule):
        source = NestedCode(model._code, _ties(model, tree.root(model) is model))
    with torch.inference_mode(False):
        return _Builder(model, source).root


def _ties(model: ScriptModule, is_root: bool) -> list[list[Path]]:
    if not is_root:
        raise UnsupportedValueError("an exported model is converted whole, not by submodules")
    paths = defaultdict(list)
    for dotted, module in model.named_modules():
        for name, held in vars(module).items():
            paths[id(held)].append((*filter(None, dotted.split(".")), name))
    return [tied for tied in paths.values() if len(tied) > 1]


def _tied_parameters(modules: list[ScriptModule]) -> Tied:
    held = [
        (it, name, id(vars(it).get(name))) for it in modules for name in it._definition.parameters
    ]
    counts, tied = Counter(key for *_, key in held), defaultdict(set)
    for module, name, key in held:
        if counts[key] > 1:
            tied[module._definition.name].add(name)
    return {owner: frozenset(names) for owner, names in tied.items()}


def _torch_tensor(tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray):
        return to_torch(tensor)
    return tensor.to_torch() if isinstance(tensor, TensorRecord) else tensor


class _Builder(Rebuilder):
    """Copies what a model holds. What was one object, or shared memory, still is or does."""

    def __init__(self, model: ScriptModule, source: ModelCode) -> None:
        super().__init__()
        constants = weights.contents(source.constants)[1:]
        found = contents([model, constants], (object,))
        copies = weights.copies_of(list(filter(weights.is_dense, found)))
        self._tensors = {
            id(it): _torch_tensor(copies.get(id(it), it))
            for it in found
            if is_tensor(it) and it is not UNDEFINED
        }
        modules = [it for it in found if isinstance(it, ScriptModule)]
        for module in modules:
            self._mark_parameters(module)
        self._code = TorchCode(source, _tied_parameters(modules), [], source.device)
        self._modules = {id(it): self._empty(it._definition.name) for it in modules}
        attributes, self._code.constants = self.run(([vars(it) for it in modules], constants))
        for module, held in zip(modules, attributes, strict=True):
            _fill(self._modules[id(module)], held)
        self.root = self._modules[id(model)]
        if isinstance(source, NestedCode):
            self._add_weightless(self.root, source.is_training)

    def visit(self, node: Any) -> Visit[Any]:
        if isinstance(node, ScriptModule):
            return at_once(self._modules[id(node)])
        return super().visit(node)

    def leaf(self, node: Any) -> Any:
        return self._tensors.get(id(node), node)

    def _mark_parameters(self, module: ScriptModule) -> None:
        for name in module._definition.parameters:
            held: Any = vars(module).get(name)
            made = self._tensors.get(id(held))
            if made is not None and not isinstance(made, torch.nn.Parameter):
                learns = name in module._trainable or (is_torch_tensor(held) and held.requires_grad)
                self._tensors[id(held)] = torch.nn.Parameter(made, learns)

    def _empty(self, class_name: str) -> ConvertedModule:
        definition = self._code.source.find_class(class_name)
        assert definition is not None
        _check_names(definition)
        module = module_class(self._code, definition)()
        module._code = self._code
        return module

    def _add_weightless(self, module: ConvertedModule, is_training: bool) -> None:
        module.training = is_training
        for name, declared in module._definition.attributes.items():
            if isinstance(declared, ClassType):
                if name not in module._modules:
                    module._modules[name] = self._empty(declared.name)
                self._add_weightless(module._modules[name], is_training)


def _check_names(definition: ClassDefinition) -> None:
    registered = {*definition.parameters, *definition.buffers}
    for name, declared in definition.attributes.items():
        is_protocol = name[:2] == name[-2:] == "__"
        is_member = isinstance(declared, ClassType) or name in registered
        if (name in RESERVED and is_member) or is_protocol or name == "forward":
            raise UnsupportedValueError(f"a torch module needs the name {brief(name)} for itself")
        if not name.isprintable() or _UNSAFE_IN_SOURCE.search(name):
            raise UnsupportedValueError(f"torch cannot take {brief(name)} as a name in a module")


def _fill(module: ConvertedModule, attributes: dict[str, Any]) -> None:
    definition = module._definition
    for name, value in attributes.items():
        is_weight = value is None or isinstance(value, torch.Tensor)
        if name in definition.parameters and is_weight:
            module._parameters[name] = value
        elif name in definition.buffers and is_weight:
            module._buffers[name] = value
        elif isinstance(value, torch.nn.Module):
            module._modules[name] = value
        elif name not in PRIVATE:  # scripting also saves some of torch's own bookkeeping
            module.__dict__[name] = value
    module._non_persistent_buffers_set.update(getattr(definition, "transients", ()))
    names = {id(held): name for name, held in module._parameters.items()}
    listed = attributes.get(FLAT_WEIGHTS)
    if isinstance(listed, list) and all(id(it) in names for it in listed):
        module._weight_names = [names[id(it)] for it in listed]
        del module.__dict__[FLAT_WEIGHTS]
