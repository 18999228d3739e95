"""Keep a module and all that it holds ready to run."""

from __future__ import annotations

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from ivalue.errors import Error, ScriptError
from ivalue.runtime import restoring, trace_refusal, weights
from ivalue.runtime.instances import Instance, methods_in
from ivalue.runtime.write_back import are_writable_arrays
from ivalue.values.class_registry import find_by_name
from ivalue.values.identity_dict import CONTAINERS
from ivalue.values.tree.structure import contents

if TYPE_CHECKING:
    from ivalue.operators.kernel_table import Function
    from ivalue.runtime.boundary import Boundary
    from ivalue.runtime.definitions import FunctionDefinition


class Member(Instance):
    """An instance that knows the tree of objects which it belongs to."""

    __slots__ = ("_tree",)
    _tree: Tree | None

    def _own_tree(self) -> Tree:
        if self._tree is None:
            object.__setattr__(self, "_tree", Tree(self))
        assert self._tree is not None
        return self._tree


def call(
    owner: Member, method: FunctionDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a method on arguments from the caller."""
    tree = owner._tree or owner._own_tree()
    if (ready := tree.ready.get(method)) is None or tree.epoch != owner._code.linker.epoch:
        ready = tree.entry(owner, method)
    arguments, run, result = ready
    values = arguments(args, kwargs)
    try:
        return result(run(owner, *values))
    except ScriptError as error:
        if tree.obstacle is not None and isinstance(error.__cause__, KeyError):
            raise tree.obstacle from error  # it is why the attribute is not there
        raise


def _run_on_writable(run: Function, *values: Any) -> Any:
    """Give a method its own copy of each read-only array, such as one in Ray's store."""
    if not any(weights.is_frozen(v) or isinstance(v, CONTAINERS) for v in values):
        return run(*values)
    frozen = list(filter(weights.is_frozen, contents(values)))
    return run(*weights.substitution(weights.copies_of(frozen))(values) if frozen else values)


def _as_given(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return args, kwargs


def _run_writer(boundary: Boundary, run: Function, owner: Member, *given: Any) -> Any:
    """Run a method that may write to its arguments."""
    if owner._code.tensors == "numpy":
        if are_writable_arrays(given):
            values = boundary.arguments(*given)
            if are_writable_arrays(values):  # a default may be read-only
                return run(owner, *values)
        run = partial(_run_on_writable, run)
    return boundary.writing_back(lambda *it: run(owner, *boundary.arguments(*it)), given)


class Tree:
    """Shared by the objects under one root, so that a call on any of them prepares them all."""

    def __init__(self, root: Member) -> None:
        self._root = weakref.ref(root)
        self.epoch = -1
        """The epoch of the runtime that the tree is ready for."""
        self.ready: dict[FunctionDefinition, tuple[Function, Function, Function]] = {}
        """The methods that need no preparing in this epoch, as `entry` returns them."""
        self.awaited: set[str] = set()
        """The custom classes of which it holds instances that could not be made."""
        self.obstacle: Error | None = None
        """Why some object's `__setstate__` could not run."""
        self._has_writable_state = False

    def notice_assignment(self) -> None:
        self.epoch, self._has_writable_state = -1, False

    def make_state_writable(self, member: Member) -> None:
        """Let the user write to each array that some method may write or assign. Nothing runs."""
        if not self._has_writable_state and member._code.tensors == "numpy":
            linker = member._code.linker
            with linker.lock:
                found = weights.contents([self.root(member), member])
                weights.thaw(found, linker.state_of(methods_in(found)))
                self._has_writable_state = True

    def root(self, member: Member) -> Member:
        root = self._root()
        return member if root is None else root

    def entry(
        self, member: Member, method: FunctionDefinition
    ) -> tuple[Function, Function, Function]:
        """Return what converts a method's arguments, what runs it and what converts its result."""
        is_torch = member._code.tensors == "torch"
        made: tuple[Function, Function, Function]
        made = (trace_refusal.uncompiled(self._entry) if is_torch else self._entry)(member, method)
        return made

    def _entry(
        self, member: Member, method: FunctionDefinition
    ) -> tuple[Function, Function, Function]:
        linker, is_torch = member._code.linker, member._code.tensors == "torch"
        with trace_refusal.outside_of_tracing() if is_torch else linker.lock:
            boundary = linker.boundary(method)
            run = linker.entry(method)
            if linker.effects.returns_attributes(linker.graph(method)):
                # The caller may keep the result, so it must be the array that later calls write.
                self.make_state_writable(member)
                run = linker.entry(method)
            while self.prepare(member):
                run = linker.entry(method)
            arguments: Function = boundary.arguments
            if is_torch:
                run = trace_refusal.traceable(run, partial(linker.plain_entry, method))
            if linker.effects.writes_arguments(linker.graph(method)):
                arguments, run = _as_given, partial(_run_writer, boundary, run)
            entry = arguments, run, boundary.result
            if not (linker.absent or self.awaited or self.obstacle):
                self.ready[method] = entry
            return entry

    def prepare(self, member: Member) -> bool:
        """Finish what loading had to leave, and make writable what calls may write.

        Returns whether that made compiled code out of date.
        """
        linker = member._code.linker
        linker.notice_registrations()
        if self.epoch == linker.epoch and not any(map(find_by_name, self.awaited)):
            return False
        with linker.lock:
            before, self.ready = linker.epoch, {}
            found = self._completed(member)
            weights.thaw(found, linker.written)
            self.epoch = linker.epoch
            return linker.epoch != before

    def _completed(self, member: Member) -> list[Any]:
        code = member._code
        roots = [self.root(member), member, code.constants]
        found = weights.contents(roots)
        if instances := restoring.revived(found):
            weights.replace(found, instances)
            code.constants[:] = weights.substitution(instances)(code.constants)
            code.linker.start_over()
        self.obstacle = None
        unrestored = list(filter(restoring.is_unrestored, self.adopt(found)))

        def run(method: FunctionDefinition, *values: Any) -> Any:
            return _run_on_writable(code.linker.entry(method), *values)

        for target in reversed(unrestored):
            self.obstacle = restoring.restore(target, run) or self.obstacle
        if instances or unrestored:
            found = weights.contents(roots)
        self.awaited = {value.name for value in found if restoring.is_absent_instance(value)}
        return found

    def adopt(self, found: list[Any]) -> list[Member]:
        """Make the objects among `found` members of this tree, and return them."""
        members = [each for each in found if isinstance(each, Member)]
        for each in members:
            object.__setattr__(each, "_tree", self)
        return members
