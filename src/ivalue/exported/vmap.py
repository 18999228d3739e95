"""Gather the nodes that `torch.vmap` leaves between its two marks into a graph, run in a loop."""

from __future__ import annotations

from ivalue.errors import FormatError
from ivalue.exported.arguments import retargeted
from ivalue.exported.targets import HIGHER_ORDER, VMAP
from ivalue.formats.pt2.fields import Json


def with_vmap_bodies(graph: Json) -> list[Json]:
    """Return the nodes of a graph, with one node for each stretch that is under `vmap`."""
    levels: list[tuple[list[Json], list[Json], Json]] = [([], [], {})]
    for node in graph["nodes"]:
        nodes, results, start = levels[-1]
        if not node["target"].startswith(VMAP):
            nodes.append(node)
            continue
        counter = {"as_sym_int": {"as_name": f"index {len(levels)}"}}
        given = [each["arg"] for each in node["inputs"]]
        match node["target"].removeprefix(VMAP):
            case "_vmap_increment_nesting" if given[1]["as_string"] != "same":
                levels.append(([], [], given[0]))
            case "_add_batch_dim" if start:
                named = {"self": given[0], "dim": given[1], "index": counter}
                nodes.append(retargeted(node, "torch.ops.aten.select.int", named))
            case "_remove_batch_dim" if start:
                results.append(node)
            case "_vmap_decrement_nesting" if start:
                levels.pop()
                outputs, dims = ([it["inputs"][at]["arg"] for it in results] for at in (0, 3))
                body = graph | {"inputs": [counter], "nodes": nodes, "outputs": outputs}
                named = {
                    "count": start,
                    "body": {"as_graph": {"graph": body}},
                    "dims": {"as_ints": [dim["as_int"] for dim in dims]},
                }
                whole = retargeted(node, HIGHER_ORDER + "vmap", named)
                levels[-1][0].append(whole | {"outputs": [it["outputs"][0] for it in results]})
            case "lazy_load_decompositions":
                pass
            case _:
                nodes.append(node)  # which is then reported as not known
    if len(levels) > 1:
        raise FormatError("the program is damaged: a vmap does not end")
    return levels[0][0]
