"""Which parts a summary shows, and under which others.

Dotted names are grouped as if they were nested. Of numbered parts that are alike, the first stands
for all. Then the lines that there are go to the largest parts.
"""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from ivalue.api.summary.parts import LONGEST_NAME, Part, is_short_tuple
from ivalue.api.summary.rows import is_pickled_function
from ivalue.values.foreign import Foreign, attributes_of, is_module
from ivalue.values.objects import Object
from ivalue.values.tree.walker import ATOMS

_NUMBERS = re.compile(r"\d+")
_NOISE = ("training", "_is_full_backward_hook")
_MOST_SETTINGS, _FIRST_SHOWN, _FIRST_SHOWN_AT_THE_TOP, _SMALL_BLOCK = 16, 8, 20, 4
_LEAST_SHARE, _SHARE_OF_A_LEVEL = 0.01, 0.05


class Group(Part):
    """The entries of a dict whose keys start with the same dotted steps."""

    def __init__(self, prefix: str, members: list[Part], level: int) -> None:
        first = members[0]
        path = first.path.removesuffix(first.key[len(prefix) :])
        super().__init__(prefix + ".*", path, level, None)
        self.children, self.length = members, len(members)
        self.add_up(members, len(prefix))


class Fold(Part):
    """Parts that share one line: those `are_alike` the one before them, or else the smallest."""

    def __init__(self, members: list[Part], *, are_alike: bool) -> None:
        super().__init__("", "", 0, None)
        self.children, self.are_alike = members, are_alike
        self.add_up(members)


class Item(NamedTuple):
    """A part, and those among its siblings that are like it."""

    part: Part
    repeats: Fold | None = None

    @property
    def nbytes(self) -> int:
        return self.part.nbytes + (self.repeats.nbytes if self.repeats else 0)


Plan = dict[Part, list[Item]]
"""The parts that are unfolded, and the items shown of each."""


class Layout:
    """Arranges the tree under `root`. Unless it `is_brief`, it leaves out only what is too deep."""

    def __init__(
        self,
        root: Part,
        depth: int | None,
        *,
        by_size: bool,
        is_brief: bool,
        groups: bool = True,
        folds_blocks: bool = False,
    ) -> None:
        self._root, self._depth = root, 1 << 62 if depth is None else depth
        self._by_size, self._is_brief = by_size, is_brief
        self._groups, self._folds_blocks = groups, folds_blocks
        self._items: dict[Part, list[Item]] = {}

    def settings(self, part: Part) -> list[Part] | None:
        """Return the plain attributes that go on an object's own line; None if it is no object."""
        if not (self._is_brief and part.children is not None):
            return None
        if not isinstance(part.content, Foreign | Object):
            return None
        plain = [each for each in part.children if _is_plain(each) and not _is_noise(each, part)]
        return plain if len(plain) <= _MOST_SETTINGS else []

    def items(self, part: Part) -> list[Item]:
        """Return all that belongs directly under `part`."""
        if not part.children or part.level >= self._depth:
            return []
        if part not in self._items:
            items = self._items[part] = self._arranged(part, part.children)
            if self._by_size:
                items.sort(key=lambda item: -item.nbytes)
        return self._items[part]

    def _arranged(self, part: Part, members: list[Part]) -> list[Item]:
        if isinstance(part, Fold):
            return list(map(Item, members))
        if (settings := self.settings(part)) is not None:
            if is_pickled_function(part.value):
                return []
            inline = set(settings)
            members = [each for each in members if not (each in inline or _is_noise(each, part))]
        if self._groups:
            members = self._grouped(members, part)
        items = _with_repeats(members) if self._folds_blocks else list(map(Item, members))
        # A group that is alone, or only a weight and its bias, is not worth a line.
        spliced = []
        for item in items:
            is_slight = isinstance(item.part, Group) and (len(items) == 1 or item.part.length <= 2)
            inner = self.items(item.part) if is_slight and not item.repeats else None
            spliced += inner or [item]
        return spliced

    def _grouped(self, members: list[Part], parent: Part) -> list[Part]:
        start = len(parent.key) - 1 if isinstance(parent, Group) else 0
        buckets: dict[object, list[Part]] = {}
        for member in members:
            dot = member.key.find(".", start, LONGEST_NAME)
            is_alone = dot < 0 or type(member.value) in ATOMS
            buckets.setdefault(member if is_alone else member.key[:dot], []).append(member)
        return [
            self._group(prefix, bucket, parent.level + 1)
            if isinstance(prefix, str) and len(bucket) > 1
            else bucket[0]
            for prefix, bucket in buckets.items()
        ]

    def _group(self, prefix: str, members: list[Part], level: int) -> Group:
        """Take in the further steps that all the members share."""
        keys = [member.key for member in members]
        first, last = min(keys), max(keys)
        while level < self._depth:
            dot = first.find(".", len(prefix) + 1, LONGEST_NAME)
            if dot < 0 or not last.startswith(first[: dot + 1]):
                break
            prefix, level = first[:dot], level + 1
        return Group(prefix, members, level)

    def plan(self, room: int, *, unfolds_repeats: bool = False) -> Plan:
        """Unfold the largest parts first, until `room` lines are taken."""
        plan: Plan = {}
        total, order = self._root.nbytes or 1, count()
        queue: list[tuple[float, int, Part, int, float, list[Item] | None]] = []

        def offer(part: Part, depth: int, scale: float) -> None:
            if part.children and part.level < self._depth:
                # What holds no tensor still deserves lines if it is near the top.
                share = max(part.nbytes * scale / total, _SHARE_OF_A_LEVEL**depth)
                worth = share + part.has_non_finite
                heapq.heappush(queue, (-worth, next(order), part, depth, scale, None))

        offer(self._root, 0, 1)
        room -= 1
        while queue and room > 0:
            _, _, part, depth, scale, hidden = heapq.heappop(queue)
            wanted = 1
            if hidden is None:
                hidden = sorted(self.items(part), key=_rank)[::-1]
                wanted = _FIRST_SHOWN if depth else _FIRST_SHOWN_AT_THE_TOP
            taken, lines = _take(hidden, wanted, room + (part in plan))
            if not taken:
                continue
            room -= lines - (part in plan)
            plan.setdefault(part, []).extend(taken)
            for item in taken:
                offer(item.part, depth + 1, scale * item.nbytes / (item.part.nbytes or 1))
                if item.repeats and unfolds_repeats:
                    offer(item.repeats, depth + _SMALL_BLOCK, scale * _LEAST_SHARE)
            if hidden:
                worth = hidden[-1].nbytes * scale / total + hidden[-1].part.has_non_finite
                if worth >= _LEAST_SHARE or len(hidden) <= room:
                    worth = max(worth, _SHARE_OF_A_LEVEL ** (depth + 1))
                    heapq.heappush(queue, (-worth, next(order), part, depth, scale, hidden))
        return plan

    def lines(self, plan: Plan | None) -> Iterator[tuple[int, Part]]:
        """Yield the part on each line with its depth. Without a plan, all is unfolded."""
        pending = [(0, self._root)]
        while pending:
            depth, part = line = pending.pop()
            yield line
            if not part.children or (plan is not None and part not in plan):
                continue
            items = self.items(part)
            chosen = None if plan is None else set(plan[part])
            shown: list[Part] = []
            hidden: list[Part] = []
            for item in items:
                if chosen is None or item in chosen:
                    shown += filter(None, item)
                else:
                    hidden += [item.part, *((item.repeats and item.repeats.children) or ())]
            shown += [Fold(hidden, are_alike=False)] if hidden else []
            pending += [(depth + 1, each) for each in reversed(shown)]


def _is_plain(part: Part) -> bool:
    return type(part.value) in ATOMS or is_short_tuple(part.value)


def _is_noise(part: Part, parent: Part) -> bool:
    """Whether this is what every module has."""
    if part.key not in _NOISE or not _is_plain(part):
        return False
    return isinstance(parent.content, Object) or is_module(attributes_of(parent.content))


def _rank(item: Item) -> tuple[bool, int]:
    return not item.part.has_non_finite, -item.nbytes


def _take(hidden: list[Item], wanted: int, room: int) -> tuple[list[Item], int]:
    """Pop the items that fit. Return them and their lines, with the one for those that stay."""
    taken, lines = list[Item](), 0
    while hidden and (len(taken) < wanted or len(hidden) == 1):
        cost = 1 + (hidden[-1].repeats is not None)
        if lines + cost + (len(hidden) > 1) > room:
            break
        taken.append(hidden.pop())
        lines += cost
    return taken, lines + bool(hidden)


def _with_repeats(members: list[Part]) -> list[Item]:
    """Put each numbered part with the first one that has the same names and shapes inside."""
    runs: dict[object, list[Part]] = {}
    for part in members:
        is_alone = part.has_non_finite or (
            type(part.value) in ATOMS and not isinstance(part, Group)
        )
        kind = _NUMBERS.sub("#", part.key[:LONGEST_NAME]), part.structure_hash
        runs.setdefault(part if is_alone else kind, []).append(part)
    repeats: dict[Part, Fold | None] = {}
    for first, *rest in runs.values():
        if len(rest) > 1 or (rest and first.tensors > _SMALL_BLOCK):
            repeats[first] = Fold(rest, are_alike=True)
        else:
            repeats |= dict.fromkeys([first, *rest])
    return [Item(part, repeats[part]) for part in members if part in repeats]
