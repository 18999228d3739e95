"""`open`: list what an input holds, and read its tensors one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, Literal, Self

from ivalue.api.loading import read_any
from ivalue.api.nested_files import with_nested
from ivalue.formats.account import Part
from ivalue.formats.reading import Access, Reading
from ivalue.formats.zip.archive import Archive
from ivalue.storage.source import Readable
from ivalue.tensors.info import set_tensor_info, tensor_info
from ivalue.tensors.refs import ConvertedRef, TensorRef
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.values.tree.structure import Rebuilder


def _finished(wanted: Reading, tensor: Any) -> Any:
    """Return a tensor that has been read as the kind that was asked for."""
    if not isinstance(tensor, TensorRecord):
        return wanted.adopt(tensor)
    if wanted.torch is None:
        return tensor
    return tensor.with_parts(list(map(wanted.adopt, tensor.parts))).to_torch()


def _as_ref(tensor: Any, wanted: Reading) -> TensorRef:
    if wanted.torch is None and isinstance(tensor, TensorRef):
        return tensor
    ref = ConvertedRef(tensor, finish=partial(_finished, wanted))
    set_tensor_info(ref, tensor_info(tensor))
    return ref


class _Finishing(Rebuilder):
    def __init__(self, wanted: Reading) -> None:
        super().__init__()
        self._wanted = wanted

    def leaf(self, node: Any) -> Any:
        return _as_ref(node, self._wanted) if isinstance(node, TensorRef) else node


class Checkpoint(Mapping[str, TensorRef]):
    """An open input: its tensors under the names that `state_dict` gives, and all of its parts."""

    def __init__(self, value: Any, reading: Reading, wanted: Reading) -> None:
        self._value = value
        self.parts: list[Part] = list(reading.account.parts.values())
        """Every file and member, with its kind and whether it is used."""
        self.notes = reading.account.notes
        """What else is to be known of the value, such as a listed tensor that is absent."""
        self.metadata = reading.metadata
        """The text that safetensors files hold beside their tensors."""
        self._reading, self._wanted = reading, wanted

    @cached_property
    def value(self) -> Any:
        """What `load` would return, with a `TensorRef` in the place of each array."""
        return (
            self._value if self._wanted.torch is None else _Finishing(self._wanted).run(self._value)
        )

    @cached_property
    def _refs(self) -> dict[str, TensorRef]:
        from ivalue.values.plain_forms import state_dict

        named = state_dict(self._value)
        return {name: _as_ref(tensor, self._wanted) for name, tensor in named.items()}

    def __getitem__(self, name: str) -> TensorRef:
        return self._refs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._refs)

    def __len__(self) -> int:
        return len(self._refs)

    def close(self) -> None:
        """Close the files. What has been read stays good, and no ref can be read any more."""
        self._reading.files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        unused = sum(not part.used for part in self.parts)
        return f"<Checkpoint: {len(self)} tensors, {len(self.parts)} parts, {unused} not used>"

    def _repr_html_(self) -> str:
        from ivalue.api.summary.inspection import Inspection

        return Inspection().of_value(self._value, self._reading)._repr_html_()

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)


def open(
    src: Readable,
    *,
    tensors: Literal["numpy", "torch"] = "numpy",
    device: object = None,
    member: str | None = None,
    dtype: object = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open whatever `load` takes, without reading the data of its tensors.

    The options are those of `load`, and apply to what each `TensorRef` reads.
    """
    wanted, reading = Reading(Access.OWNED, tensors, device), Reading(Access.SKIPPED)
    if dtype is not None:
        from ivalue.api.dtype_option import cast_floats
        from ivalue.tensors.casting import cast_target

        target = cast_target(dtype)
    value = unread_value(src, reading, member, storage_options)
    if dtype is not None:
        value = cast_floats(value, target, reading)
    return Checkpoint(value, reading, wanted)


def unread_value(
    src: Readable, reading: Reading, member: str | None, storage_options: Mapping[str, Any] | None
) -> Any:
    """Return the value of any input with refs for its tensors, given a reading that skips data."""
    value = read_any(src, reading, _open_module, member=member, storage_options=storage_options)
    return value if set(reading.formats) <= {"safetensors"} else with_nested(value, reading)


def _open_module(archive: Archive, reading: Reading) -> Any:
    from ivalue.runtime.module import ScriptObject
    from ivalue.runtime.restoring import is_unrestored
    from ivalue.script.loading import load_module
    from ivalue.values.tree.structure import reachable

    module = load_module(archive, reading)
    if not any(
        isinstance(each, ScriptObject) and is_unrestored(each) for each in reachable(module)
    ):
        return module
    # Only the model's own __setstate__ gives its tensors their names, and that needs the data.
    reading.access = Access.OWNED
    try:
        return load_module(archive, reading)
    finally:
        reading.access = Access.SKIPPED
