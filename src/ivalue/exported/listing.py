"""A program as text, without what differs between two exports of it, such as stack traces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ivalue.exported.signature import Signature
from ivalue.formats.pt2.fields import DTYPES, Json, choice


def listing(document: Json, signature: Signature) -> str:
    module = document["graph_module"]
    specs = module["signature"]
    lines = [f"input {each}" for each in signature.inputs]
    lines += [f"require {each}" for each in (*signature.ranges, *signature.guards)]
    lines += _roles(specs["input_specs"])
    lines += _graph(module["graph"], "forward", "")
    lines += _roles(specs["output_specs"])
    result = signature.result.build(iter(range(len(signature.result_types))))
    return "\n".join([*lines, f"result {result}", ""])


def _roles(specs: list[Json]) -> Iterator[str]:
    for kind, held in map(choice, specs):
        if (name := next((held[key] for key in held if key.endswith("_name")), None)) is not None:
            yield f"{kind.replace('_', ' ')} {name} as {held['arg']['name']}"


def _graph(graph: Json, name: str, indent: str) -> Iterator[str]:
    yield f"{indent}def {name}({_listed(graph['inputs'])}):"
    for node in graph["nodes"]:
        for each in node["inputs"]:
            if (nested := each["arg"].get("as_graph")) is not None:
                yield from _graph(nested["graph"], nested["name"], indent + "  ")
        given = (f"{it['name']}=" * bool(it["name"]) + _text(it["arg"]) for it in node["inputs"])
        results = f"{_listed(node['outputs'])} = " * bool(node["outputs"])
        yield f"{indent}  {results}{node['target'].removeprefix('torch.ops.')}({', '.join(given)})"
    yield f"{indent}  return {_listed(graph['outputs'])}"


def _listed(arguments: list[Any]) -> str:
    return ", ".join(map(_text, arguments))


def _text(field: Any) -> str:
    match field:
        case {"as_none": _}:
            return "None"
        case {"as_scalar_type": number} if number in DTYPES:
            return DTYPES[number].name
        case {"name": str(name)} | {"as_name": str(name)}:
            return name
        case dict():
            return ":".join(_text(held) for held in field.values() if held is not None)
        case list():
            return f"[{_listed(field)}]"
    return repr(field)
