"""What a summary says of a model beside its tree. None of its code runs."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

from ivalue.api.summary.first_layers import requirements_of
from ivalue.api.summary.rows import unmangled
from ivalue.errors import Error, some_of
from ivalue.exported.module import ExportedModule
from ivalue.formats.pickle.pickles import unpickle
from ivalue.formats.reading import Access, Reading
from ivalue.formats.storages import StoredData, storage_dtype
from ivalue.formats.unread import LostBytes
from ivalue.formats.zip.archive import Archive
from ivalue.runtime.module import ScriptModule
from ivalue.runtime.needs import needs_of
from ivalue.storage.source import source_in_memory
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.values.collector import collector_paused
from ivalue.values.plain_forms import state_dict

_TRACED_INPUTS = "traced_inputs.pkl"
_WIDTH, _LONGEST_LINE = 100, 1000
_MOST_METHODS, _MOST_INPUTS, _MOST_NAMES, _MOST_FAULTS = 5, 8, 5, 2


def traced_inputs(archive: Archive, reading: Reading) -> dict[Any, Any]:
    """Return the examples that a model was traced with, by method. torch keeps no data of them."""
    if _TRACED_INPUTS not in archive:
        return {}
    data, own = archive.read_pickle(_TRACED_INPUTS), reading.aside(Access.SKIPPED)
    absent = LostBytes(source_in_memory(data), own)

    def storage(saved_id: Any) -> StoredData:
        kind = saved_id[1] if type(saved_id) is tuple and len(saved_id) > 1 else None
        return StoredData(absent, storage_dtype(kind), "cpu", own)

    with suppress(Error):  # the model loads and runs without them
        examples, _ = unpickle(data, own, storage, None)
        return examples if isinstance(examples, dict) else {}
    return {}


def facts_of(module: ScriptModule, examples: dict[Any, Any]) -> dict[str, Any]:
    """Return facts about a module that JSON can hold."""
    needs = needs_of(module)
    names = sorted(module.method_names(), key=lambda name: name != "forward")
    return {
        "methods": [signature_of(module, name) for name in names],
        "inputs": [
            each
            for name in names[: 0 if isinstance(module, ExportedModule) else _MOST_METHODS]
            for each in inputs_of(module, name, examples)
        ],
        **_exported_facts(module),
        "changed_attributes": needs.changed,
        "operators": needs.operators,
        "missing": needs.missing,
        "unreadable_methods": needs.faults,
        "extra_files": {name: len(content) for name, content in module.extra_files.items()},
    }


def _exported_facts(module: ScriptModule) -> dict[str, Any]:
    """A program from torch.export declares its inputs."""
    if isinstance(module, ExportedModule) and module.method_names():
        with suppress(Error):  # what cannot be read is among the faults
            fields = "name", "dtype", "shape"
            inputs = [
                {"method": "forward", **dict(zip(fields, each.texts, strict=True))}
                | {"source": "as exported"}
                for each in module._code.signature.inputs
            ]
            return {"inputs": inputs, "conditions": module.conditions}
    return {}


def signature_of(module: ScriptModule, name: str) -> str:
    try:
        return module.get_method(name).signature
    except Error:  # it is listed among the unreadable ones, with the reason
        return f"{name}(...)"


def inputs_of(module: ScriptModule, name: str, examples: dict[Any, Any]) -> list[dict[str, str]]:
    """Return what is known of a method's tensor inputs, each fact with where it comes from."""
    found: list[tuple[str, str, str, str]] = []
    with suppress(Error), collector_paused():  # what cannot be read is among the faults
        method = module.get_method(name)
        names = [argument.name for argument in method.schema.arguments[1:]]
        given = examples.get(name)
        if not (isinstance(given, list) and len(given) == len(names)):
            given = [None] * len(names)
        requirements = requirements_of(method.inlined_graph, module) if names else {}
        for at, (parameter, example) in enumerate(zip(names, given, strict=True)):
            for path, tensor in state_dict({parameter: example}).items():
                found.append((path, dtype_of(tensor).name, str(list(tensor.shape)), "as traced"))
            if at in requirements and not (is_tensor(example) and requirements[at].shape):
                dtype, shape, layer = requirements[at]
                if found and found[-1][0] == parameter:
                    found[-1] = (*found[-1][:3], f"as traced, for {layer}")
                else:
                    found.append((parameter, dtype, shape, f"for {layer}"))
    fields = "name", "dtype", "shape", "source"
    return [{"method": name, **dict(zip(fields, each, strict=True))} for each in found]


def model_lines(facts: dict[str, Any], *, is_brief: bool) -> Iterator[tuple[int, str]]:
    """Yield the facts as text, each line with its depth."""
    most = _MOST_METHODS if is_brief else None
    inputs = facts["inputs"][: _MOST_INPUTS if is_brief else None]
    for signature in facts["methods"][:most]:
        yield 0, (unmangled(signature) if is_brief else signature)[:_LONGEST_LINE]
        for each in inputs:
            if signature.startswith(each["method"] + "("):
                yield 1, f"{each['name']}: {each['dtype']}{each['shape']}  {each['source']}"
    if hidden := len(facts["inputs"]) - len(inputs):
        yield 1, f"... {hidden:,} more inputs"
    if others := facts["methods"][most:] if is_brief else []:
        yield 0, f"other methods: {_some([each.partition('(')[0] for each in others])}"
    if not facts["methods"]:
        yield 0, "no methods"
    lists = {
        **({"conditions": facts["conditions"]} if facts.get("conditions") else {}),
        "attributes that calls change": facts["changed_attributes"],
        "operators needed": facts["operators"],
        "missing on NumPy": facts["missing"],
        **({"extra files": list(facts["extra_files"])} if facts["extra_files"] else {}),
    }
    nothing = "none in what can be read" if facts["unreadable_methods"] else "none"
    for title, names in lists.items():
        if not is_brief:
            yield 0, f"{title} ({len(names):,}):" if names else f"{title}: {nothing}"
            wrapped = textwrap.wrap(", ".join(names), _WIDTH, break_long_words=False)
            yield from ((1, line[:_LONGEST_LINE]) for line in wrapped)
        elif names is not facts["operators"]:
            yield 0, f"{title}: {_some(names) or nothing}"
    faults = facts["unreadable_methods"]
    for fault in faults[: _MOST_FAULTS if is_brief else None]:
        lines = f"cannot be read: {fault[:_LONGEST_LINE]}".splitlines()
        yield from ((0, line) for line in lines[: 1 if is_brief else None])
    if is_brief and len(faults) > _MOST_FAULTS:
        yield 0, f"... {len(faults) - _MOST_FAULTS:,} more cannot be read"


def _some(names: list[str]) -> str:
    shown = [name[:_WIDTH] for name in names]
    fitting = sum(length <= _WIDTH for length in accumulate(map(len, shown[:_MOST_NAMES])))
    return some_of(shown, fitting)
