"""Replace what a pickle referred to before it was complete, and its bare storages."""

from __future__ import annotations

from typing import Any

from ivalue.formats.pickle.builder import Builder
from ivalue.formats.storages import StoredData
from ivalue.values.tree.structure import Rebuilder
from ivalue.values.tree.walker import SAME_PLACE, Visit


class _Replacer(Rebuilder):
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self._builder = builder

    def visit(self, node: Any) -> Visit[Any]:
        if id(node) in self._builder.replaced:
            return (yield SAME_PLACE, self._builder.replaced[id(node)][1])
        return (yield from super().visit(node))

    def leaf(self, node: Any) -> Any:
        return node.as_value(self._builder.reading) if type(node) is StoredData else node


def replace_placeholders(value: Any, builder: Builder) -> Any:
    replacer = _Replacer(builder)
    for attributes in builder.hidden:
        if type(attributes) is dict:
            attributes.update(replacer.run(attributes))
    return replacer.run(value)
