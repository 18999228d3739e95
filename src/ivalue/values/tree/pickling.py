"""How boxes, objects, cells and custom objects pickle.

Their tensors go through the packer, so a view brings only its own bytes, and under protocol 5 they
travel out of band, torch's too. A receiver that has no torch gets arrays in their place.
"""

from __future__ import annotations

import pickle
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, SupportsIndex

import numpy as np

from ivalue.errors import DependencyError
from ivalue.stored import stable_name
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import (
    Array,
    array_dtype,
    as_constant,
    is_torch_instance,
    is_torch_tensor,
    require_torch,
    to_torch,
    to_torch_constant,
)
from ivalue.tensors.devices import Device, Size
from ivalue.tensors.dlpack import transient_arrays
from ivalue.tensors.exported_buffers import lasting_buffers
from ivalue.tensors.info import PLAIN, full_info
from ivalue.tensors.packing import intersecting, pack
from ivalue.tensors.saved_info import with_info
from ivalue.tensors.storage import address_of
from ivalue.tensors.tensor_record import UNDEFINED, TensorRecord
from ivalue.tensors.torch_records import as_record
from ivalue.tensors.views import strided_view, torch_view
from ivalue.types.dtypes import DType
from ivalue.values.class_registry import blank, find_by_class
from ivalue.values.tree.copying import deep_copy
from ivalue.values.tree.node import Node
from ivalue.values.tree.structure import Rebuilder
from ivalue.values.tree.walker import SAME_PLACE, Visit, at_once

Recipe = tuple[Any, ...]

_thread = threading.local()


def reduce_value(value: Any, protocol: SupportsIndex = 0) -> Recipe:
    """The `__reduce_ex__` of each class that pickles this way. `copy` cannot follow its result."""
    session = getattr(_thread, "session", lambda: None)() or _Session()
    return _last, (session, _Deferred(value))


def install_pickling(cls: Any) -> None:
    """Make a class that has `__getstate__` and `__setstate__` pickle this way, and still copy."""
    if cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__:
        cls.__reduce_ex__ = reduce_value
        cls.__copy__ = getattr(cls, "__copy__", _copy_instance)
        cls.__deepcopy__ = getattr(cls, "__deepcopy__", _deep_copy_instance)


def _copy_instance(instance: Any) -> Any:
    copied = _blank(type(instance))
    copied.__setstate__(instance.__getstate__())
    return copied


def _deep_copy_instance(instance: Any, memo: dict[int, Any]) -> Any:
    copied = memo[id(instance)] = _blank(type(instance))
    copied.__setstate__(deep_copy(instance.__getstate__(), memo))
    return copied


def _pickles_by_state(cls: type) -> bool:
    if cls.__reduce_ex__ is reduce_value:
        return True
    entry = find_by_class(cls)
    return entry is not None and entry.form == "custom_class" and entry.set_state is not None


class _Session:
    """Lets the values that one pickler meets share one preparer, so what they share stays one.

    A session is pickled ahead of each value. Only the pickler's memo keeps it alive, and that
    pickler reduces it once, so a second reduction means that another pickler has begun.
    """

    preparer: Preparer | None = None

    def __init__(self) -> None:
        _thread.session = weakref.ref(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Recipe:
        if self.preparer is not None:
            return _last, (_Session(),)
        self.preparer = Preparer(int(protocol))
        return tuple, ()


class _Deferred:
    """A value that is prepared only once its session has been pickled."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce_ex__(self, protocol: SupportsIndex) -> Recipe:
        session = _thread.session()  # a pickler with no memo has dropped it by now
        preparer = Preparer(int(protocol)) if session is None else session.preparer
        return _last, (preparer.prepare(self._value),)


class _StandIn:
    """Pickles as `recipe` says. Made first and filled in later, it can be part of a cycle."""

    __slots__ = ("recipe",)

    def __init__(self, *recipe: Any) -> None:
        self.recipe = recipe

    def __reduce_ex__(self, protocol: SupportsIndex) -> Recipe:
        return self.recipe


_Dense = tuple[Any, _StandIn, bool]
"""A dense tensor, what stands for it, and whether it is to arrive as torch's."""


class Preparer(Rebuilder):
    """Copies the containers of a value, with stand-ins for its tensors and objects."""

    def __init__(self, protocol: int) -> None:
        super().__init__()
        self._has_buffers = protocol >= 5
        self._blanks: dict[object, _StandIn] = {}

    def prepare(self, value: Any) -> Any:
        self._dense: list[_Dense] = []
        self._has_state = self._has_cells = False
        with ExitStack() as self._borrows:
            prepared = self.run(value)
            if rest := self._leave_to_numpy(self._dense):
                self._place_tensors(rest)
        return prepared

    def visit(self, node: Any) -> Visit[Any]:
        if is_tensor(node) and node is not UNDEFINED:
            return self._tensor(node)
        if isinstance(node, Node):
            return node._tree_stand_in(self)
        if _pickles_by_state(type(node)):
            shell = _blank, (type(node),)
            return self.instance(node, shell, (node.__getstate__(),), _set_state)
        if is_torch_instance(node, "Size", "device"):
            ours = Size(node) if isinstance(node, tuple) else Device(node)
            return at_once(_StandIn(_as_torch, (ours,)))
        return super().visit(node)

    def leaf(self, node: Any) -> Any:
        constant = as_constant(node)
        return node if constant is None or constant is node else _StandIn(_as_torch, (constant,))

    def call(self, function: Any, *arguments: Any) -> _StandIn:
        """Return what pickles as this call."""
        return _StandIn(function, arguments)

    def blank(self, original: object) -> _StandIn:
        """Return what pickles as one new instance of the class of `original`, however often met."""
        return self._blanks.setdefault(original, _StandIn(type(original), ()))

    def hold(self, borrow: AbstractContextManager[Any]) -> Any:
        """Keep a cell borrowed until its tensors have been copied, and return its content."""
        self._has_state = self._has_cells = True
        return self._borrows.enter_context(borrow)

    def instance(
        self, node: Any, shell: Recipe, state: Any, fill: Any, is_inert: bool = False
    ) -> Visit[Any]:
        """Return what pickles as the call `shell`, and then `fill(instance, state)`."""
        stand_in = self.remember(node, _StandIn())
        self._has_state |= not is_inert
        stand_in.recipe = *shell, (yield SAME_PLACE, state), None, None, fill
        return stand_in

    def _tensor(self, tensor: Any) -> Visit[Any]:
        is_torch, record = is_torch_tensor(tensor), as_record(tensor)
        if record is None:
            stand_in = self._dense_part(tensor, is_torch)
        else:
            parts = [self._dense_part(part, is_torch) for part in record.parts]
            stand_in = _StandIn(_record, (record.with_parts(()), parts, is_torch))
        if (info := full_info(tensor)) == PLAIN:
            return stand_in
        attributes = (yield SAME_PLACE, dict(info.attributes)) if info.attributes else None
        return _StandIn(with_info, (stand_in, info._replace(attributes=attributes)))

    def _dense_part(self, tensor: Any, is_torch: bool) -> _StandIn:
        self._dense.append((tensor, stand_in := _StandIn(), is_torch))
        return stand_in

    def _leave_to_numpy(self, dense: list[_Dense]) -> list[_Dense]:
        """Let NumPy pickle the arrays for which nothing more is needed, and return the rest."""
        arrays = [each for each, _, is_torch in dense if type(each) is np.ndarray and not is_torch]
        if not self._has_buffers or self._has_state or len(arrays) < len(dense):
            return dense
        shared, rest = intersecting(arrays), []
        for at, (array, stand_in, _) in enumerate(dense):
            if array.flags.c_contiguous and array.dtype.isbuiltin == 1 and at not in shared:
                stand_in.recipe = array.__reduce_ex__(5)
            else:
                rest.append(dense[at])
        return rest

    def _place_tensors(self, dense: list[_Dense]) -> None:
        tensors = [tensor for tensor, _, _ in dense]
        arrays = transient_arrays(tensors)
        regions, views = pack(arrays)
        roots = [_StandIn() for _ in regions]
        torch_roots = [_StandIn(_as_torch, (root,)) for root in roots]
        written: set[int] = set()
        of_torch: set[int] = set()
        for (_, stand_in, is_torch), array, view in zip(dense, arrays, views, strict=True):
            layout = array_dtype(array).name, view.offset, array.shape, view.strides
            whole = torch_roots[view.region] if is_torch else None
            is_writable = is_torch or array.flags.writeable
            stand_in.recipe = _view, (roots[view.region], whole, is_writable, *layout)
            if is_writable:
                (of_torch if is_torch else written).add(view.region)
        # Pickle reads a buffer later, when a cell is no longer borrowed.
        if self._has_cells or not self._has_buffers:
            contents = [region.data() for region in regions]
        else:
            contents = lasting_buffers(regions, views, tensors)
        for at, (root, data) in enumerate(zip(roots, contents, strict=True)):
            # As with NumPy's own pickles, a plain array stays over a read-only buffer, uncopied.
            may_freeze = self._has_buffers and data.flags.writeable and not self._has_state
            must_write = at in of_torch or (at in written and not may_freeze)
            buffer: Any
            if self._has_buffers:
                # Over a memoryview, the buffer crashes Python 3.11 when it is collected in a cycle.
                held: Any = data.copy() if self._has_cells else data
                buffer = pickle.PickleBuffer(held)
            else:
                buffer = data.tobytes()
            root.recipe = _root, (buffer, must_write)


@stable_name()
def _last(*values: Any) -> Any:
    return values[-1]


@stable_name()
def _blank(cls: type) -> Any:
    return blank(cls)


@stable_name()
def _set_state(instance: Any, state: tuple[Any]) -> None:
    instance.__setstate__(*state)


@stable_name()
def _root(buffer: Any, must_write: bool) -> Array:
    root = np.frombuffer(memoryview(buffer), np.uint8)
    alignment = 16 if must_write else 8
    is_unfit = (must_write and not root.flags.writeable) or address_of(root) % alignment
    return root.copy() if is_unfit else root


@stable_name()
def _view(root: Array, torch_root: Any, is_writable: bool, dtype: str, *layout: Any) -> Any:
    array = strided_view(root, DType[dtype].numpy, *layout)
    if is_torch_tensor(torch_root):
        return torch_view(torch_root, array, layout[0])
    array.flags.writeable &= is_writable
    return array


@stable_name()
def _record(shell: TensorRecord, parts: list[Any], is_torch: bool) -> Any:
    record = shell.with_parts(parts)
    return _as_torch(record) if is_torch else record


@stable_name()
def _as_torch(value: Any) -> Any:
    """Return torch's counterpart of `value`, or `value` itself where there is no torch."""
    with suppress(DependencyError):
        torch = require_torch()
        if isinstance(value, np.ndarray):
            return to_torch(value)
        if isinstance(value, TensorRecord):
            return value.to_torch()
        if isinstance(value, Size | Device):
            return torch.Size(value) if isinstance(value, Size) else torch.device(str(value))
        return to_torch_constant(value)
    return value
