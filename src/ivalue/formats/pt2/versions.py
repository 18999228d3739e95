"""Bring the JSON of an older torch to the newest schema, so that all else knows only that one.

Schema 1 is torch 2.1, 2 is torch 2.2, 5 is 2.3 and 2.4, 7 is 2.5, and 8 is 2.6 onwards.
"""

from __future__ import annotations

import json
import re
from typing import Any

from ivalue.errors import FormatError
from ivalue.formats.pt2.fields import Json, choice, expect, graphs_in
from ivalue.formats.reading import UnreadFormatError

_NEWEST_MAJOR = 8
_OLDEST_KEPT = 8, 7
"""From here on, a schema only gained fields that have defaults."""
_OLD_MODULE = re.compile(r"(\w++):\((.*),([^,]*)\)")
_BARE_SYMBOL = re.compile(r"(?<![\w'])([sifu])\d+(?![\w'])")
_FLASH_ATTENTION = "torch.ops.aten._scaled_dot_product_flash_attention"


def schema_version(document: Json) -> tuple[int, int]:
    """Return the major and minor number of the schema. A newer major one is refused."""
    given = document["schema_version"]
    major, minor = (given["major"], given["minor"]) if isinstance(given, dict) else (given, 0)
    if expect(major, int) > _NEWEST_MAJOR:
        raise UnreadFormatError(
            f"the program has schema {major}.{expect(minor, int)}, "
            f"and this library reads schemas 1 to {_NEWEST_MAJOR}"
        )
    if major < 1:
        raise FormatError(f"there is no schema {major}")
    return major, expect(minor, int)


def upgraded(document: Json) -> tuple[Json, dict[str, str]]:
    """Return the newest form of a document, which may be changed on the way.

    Schema 1 keeps constants in its graphs, as checkpoints in base64. They are returned by name.
    """
    if schema_version(document) >= _OLDEST_KEPT:
        return document, {}
    document = _with_new_fields(document)
    module = document["graph_module"]
    constants = _lift_constants(module["graph"])
    for graph in graphs_in(module["graph"]):
        _upgrade_graph(graph)
    if "call_spec" in module:
        _upgrade_signature(module, constants)
        _equate_sizes(document)
    for spec in module["signature"]["input_specs"]:
        if "buffer" in spec:
            spec["buffer"].setdefault("persistent", True)
    for bounds in document["range_constraints"].values():
        for end in "min_val", "max_val":  # the largest integers stood for infinity
            bounds[end] = None if abs(bounds[end] or 0) >= 2**63 - 2 else bounds[end]
    dialect = document.pop("dialect", "ATEN")
    document.setdefault("verifiers", [dialect])
    document["schema_version"] = dict(zip(("major", "minor"), _OLDEST_KEPT, strict=True))
    return document, constants


def _with_new_fields(field: Any) -> Any:
    """Drop the unused keys of unions, and give each field that changed its new form."""
    if type(field) is list:
        return list(map(_with_new_fields, field))
    if type(field) is not dict:
        return field
    made = {key: _with_new_fields(value) for key, value in field.items() if value is not None}
    if "min_val" in field and "max_val" in field:
        return field
    if made.get("as_none") == []:
        made["as_none"] = True
    if type(made.get("as_tensor")) is str:
        made["as_tensor"] = {"name": made["as_tensor"]}
    if type(made.get("as_expr")) is str:
        made["as_expr"] = _with_new_fields({"expr_str": made["as_expr"]})
    if type(made.get("storage_offset")) is int:
        made["storage_offset"] = {"as_int": made["storage_offset"]}
    if type(made.get("expr_str")) is str:
        made["expr_str"] = _BARE_SYMBOL.sub(_symbol, made["expr_str"])
        if type(hint := made.get("hint")) in (int, bool):
            made["hint"] = {f"as_{type(hint).__name__}": hint}
    return made


def _symbol(found: re.Match[str]) -> str:
    return f"Symbol('{found[0]}', {'positive=True, ' * (found[1] == 's')}integer=True)"


def _lift_constants(root: Json) -> dict[str, str]:
    """Make the constants of the outer graph its first inputs."""
    constants: dict[str, str] = root.pop("constants", {})
    root["inputs"][:0] = [{"as_tensor": {"name": name}} for name in constants]
    return constants


def _upgrade_graph(graph: Json) -> None:
    if graph.pop("constants", None):
        raise UnreadFormatError("a branch or loop has tensor constants, as only torch 2.1 wrote")
    tensors = graph["tensor_values"]
    tensors |= {name: held["meta"] for name, held in tensors.items() if "dtype" not in held}
    for node in graph["nodes"]:
        if stack := node["metadata"].get("nn_module_stack"):
            node["metadata"]["nn_module_stack"] = ";".join(map(_module_entry, stack.split(";")))
        if any("as_graph" in each["arg"] for each in node["inputs"]):
            _upgrade_results(node)
        if node["target"].endswith(".map_impl") and "as_int" in node["inputs"][1]["arg"]:
            _upgrade_map(node)
        elif node["target"].endswith(".while_loop") and len(node["inputs"]) == 3:
            node["inputs"].append({"name": "", "arg": {"as_tensors": []}})
        elif node["target"] == _FLASH_ATTENTION + ".default":
            query = node["inputs"][0]["arg"]["as_tensor"]["name"]
            if tensors[query]["device"]["type"] == "cpu":  # which has its own operator now
                node["target"] = _FLASH_ATTENTION + "_for_cpu.default"
                node["inputs"] = [it for it in node["inputs"] if it["name"] != "return_debug_mask"]
                node["outputs"] = node["outputs"][:2]


def _module_entry(entry: str) -> str:
    found = _OLD_MODULE.fullmatch(entry)
    return ",".join(found.groups()) if found else entry


def _upgrade_results(node: Json) -> None:
    """A list stood for the tuple of results of a branch or loop, and a tensor for itself."""
    outputs = node["outputs"]
    is_list = len(outputs) == 1 and "as_tensors" in outputs[0]
    if is_list:
        node["outputs"] = [{"as_tensor": each} for each in outputs[0]["as_tensors"]]
    node.setdefault("is_hop_single_tensor_return", len(outputs) == 1 and not is_list)


def _upgrade_map(node: Json) -> None:
    """The mapped tensors and the others came in one row, after the count of the first."""
    body, count, *rest = node["inputs"]
    tensors, split = [each["arg"]["as_tensor"] for each in rest], count["arg"]["as_int"]
    lists = tensors[:split], tensors[split:]
    node["inputs"] = [body, *({"name": "", "arg": {"as_tensors": each}} for each in lists)]
    node["target"] = "torch.ops.higher_order.map_impl"


def _upgrade_signature(module: Json, constants: dict[str, str]) -> None:
    graph, old = module["graph"], module["signature"]
    if old.get("backward_signature"):
        raise UnreadFormatError("the program computes gradients, in the form of torch 2.1")
    places = (
        ("parameter", old["inputs_to_parameters"]),
        ("buffer", old["inputs_to_buffers"]),
        ("tensor_constant", {name: name for name in constants}),
    )

    def spec(argument: Json, tables: Any, otherwise: str) -> Json:
        tensor = argument.get("as_tensor", {})
        for kind, names in tables:
            if tensor.get("name") in names:
                key = kind.removesuffix("_mutation") + "_name"
                return {kind: {"arg": tensor, key: names[tensor["name"]]}}
        return {otherwise: {"arg": argument}}

    # The new values of buffers come first, and the caller may get one of them as well.
    changed = len(graph["outputs"]) - len(old["user_outputs"])
    mutations = [("buffer_mutation", old["buffers_to_mutate"])]
    module["signature"] = {
        "input_specs": [spec(each, places, "user_input") for each in graph["inputs"]],
        "output_specs": [
            spec(each, mutations if at < changed else (), "user_output")
            for at, each in enumerate(graph["outputs"])
        ],
    }
    trees = module.pop("call_spec")
    signature = {"inputs": [], "outputs": [], **trees, "in_spec": _with_keywords(trees["in_spec"])}
    others = [entry for entry in module["module_call_graph"] if entry["fqn"]]
    module["module_call_graph"] = [{"fqn": "", "signature": signature}, *others]


def _with_keywords(text: str) -> str:
    """Without keyword arguments, the tree was that of the positional ones alone."""
    version, tree = json.loads(text)
    if [child["type"] for child in tree["children_spec"]] == ["builtins.tuple", "builtins.dict"]:
        return text
    keywords = {"type": "builtins.dict", "context": "[]", "children_spec": []}
    return json.dumps([version, {**tree, "children_spec": [tree, keywords]}])


def _equate_sizes(document: Json) -> None:
    """Sizes that had to be equal had a symbol each. Give them the same one."""
    tensors = document["graph_module"]["graph"]["tensor_values"]
    pairs = document.pop("equality_constraints", [])
    for (first, first_axis), (second, second_axis) in pairs:
        kept, other = tensors[first]["sizes"][first_axis], tensors[second]["sizes"][second_axis]
        if choice(other)[0] == "as_expr":
            tensors[second]["sizes"][second_axis] = kept
