"""The options of one load, and what it finds on the way."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from ivalue.errors import (
    ConversionError,
    FormatError,
    UsageError,
    brief,
    describe,
)
from ivalue.formats.account import Account, Nesting, OpenFiles
from ivalue.storage.source import Source
from ivalue.tensors.bridge import Array, require_torch, to_torch
from ivalue.tensors.devices import CPU, Device
from ivalue.tensors.info import PLAIN, TensorInfo
from ivalue.values.keys import KeyGuard


class UnreadFormatError(FormatError):
    """The input may be sound and holds a model, in a form that this library does not read."""


class SeveralValuesError(FormatError):
    """The files of a folder may each be sound, but nothing says how they make one value."""


class Access(Enum):
    """How the data of tensors is got."""

    OWNED = auto()
    """Read into memory, and checked against the CRCs."""
    MAPPED = auto()
    """Mapped copy-on-write where it is stored as it is used; else owned."""
    MAPPED_CHECKED = auto()
    """Mapped, after a pass that checks the CRCs and keeps nothing."""
    SKIPPED = auto()
    """Not read: a `TensorRef` stands in the place of each array."""


_CHECKED = Access.OWNED, Access.MAPPED_CHECKED
_MAPPED = Access.MAPPED, Access.MAPPED_CHECKED


class Maker(NamedTuple):
    """What a name in a pickle stands for."""

    make: Callable[..., Any]
    """Is given the arguments of a call, and returns the object."""
    build: Callable[[Any, Any], Any] | None = None
    """Is given an object from `make` and its state, and returns what stands in its place."""


class Audit(ABC):
    """What readers tell `verify`, and what they hand over to it. `formats/audit` implements it."""

    damaged: list[tuple[str, Any]]
    """Each problem that did not stop the reading, with the storage that it concerns."""
    unread: list[str]
    """What may be sound and may hold a model or a pickle, but could not be looked into."""
    model_code: list[str]
    is_allowed: Callable[[str], bool]

    @abstractmethod
    def of_part(self, part: str, reading: Reading) -> AbstractContextManager[None]:
        """Put the name of a file on what is noted while it is read."""

    @abstractmethod
    def note_dangerous(self, what: str, text: str) -> None:
        """Note text that torch would run, and that is not what it should be."""

    @abstractmethod
    def note_unexplained(self, where: str, count: int) -> None:
        """Note bytes that are no part of the value."""

    @abstractmethod
    def note_refusal(self, reason: str | None) -> None:
        """Note why `torch.load(weights_only=True)` would refuse the file."""

    @abstractmethod
    def watching(self, source: Source, start: int, builder: Any) -> AbstractContextManager[None]:
        """Watch a `Builder` run the pickle at `start`."""

    @abstractmethod
    def check_stream(self, source: Source, format: str, reading: Reading) -> None:
        """Look further at a checkpoint that is no zip archive, and has been read."""

    @abstractmethod
    def check_archive(self, archive: Any, reading: Reading) -> None:
        """Look further at a `ZipArchive` that has been read."""

    @abstractmethod
    def check_zip(self, directory: Any, reader: Any) -> None:
        """Check the CRCs of a zip archive of files, given its `Directory` and `RecordReader`."""

    @abstractmethod
    def check_tar(self, source: Source, end: int, reading: Reading) -> None:
        """Look at a tar archive of files, whose last member stops at `end`."""

    @abstractmethod
    def check_failed(self, source: Source, format: str | None, reading: Reading) -> None:
        """Search a file whose reading has failed."""

    @abstractmethod
    def examine(self, source: Source, name: str, reading: Reading) -> None:
        """Take over a file of any kind."""

    @abstractmethod
    def examine_folder(self, folder: Any, names: Iterable[str] | None = None) -> None:
        """Take over an `OpenedFolder`, or those of the named files that are not read yet."""


class Reading:
    """One load, which may span several pickles and files."""

    def __init__(
        self,
        access: Access = Access.OWNED,
        tensors: str = "numpy",
        device: object = None,
        *,
        place: Callable[[Any, str], Any] | None = None,
        encoding: str = "utf-8",
        audit: Audit | None = None,
        progress: Callable[[int], object] = lambda count: None,
        account: Account | None = None,
    ) -> None:
        if tensors not in ("numpy", "torch"):
            raise UsageError(f"tensors must be 'numpy' or 'torch', got {describe(tensors)}")
        self.access, self.tensors, self.encoding, self.audit = access, tensors, encoding, audit
        self.device = None if device is None else _checked_device(device, tensors)
        if self.device is not None and self.device.type == "meta" and access is Access.OWNED:
            self.access = Access.MAPPED  # no data is wanted
        self.torch: Any = require_torch() if tensors == "torch" else None
        self.place = place if self.device is None else self._to_device
        """Moves an untyped torch storage, given its saved location. None leaves it on the CPU."""
        self.progress = progress
        """Is given each count of bytes that has been checked, from any thread."""
        self.checks_all = self.access in _CHECKED
        """Whether to make the checks that cost reads, such as of a zip's CRC over a member."""
        self.salvages = False
        """Whether a file that is cut off or damaged still gives refs, which then fail to read."""
        self.read_script: Callable[[Any, Reading], Any] | None = None
        """Gives the value of a TorchScript `Archive`. Without it such a file is refused."""
        self.read_exported: Callable[[Any, Reading], Any] | None = None
        """The same for a `SavedProgram` of torch.export."""
        self.default_byteorder = "little"
        """Of a zip archive that does not record its own."""
        self.shared_mapping: Array | None = None
        """The bytes of the file, where writes to its tensors are to reach it."""
        self.account, self.nesting = account or Account(), Nesting()
        self.files = OpenFiles(are_kept=access is Access.SKIPPED and audit is None)
        self.budget = KeyGuard()
        self._is_placed = place is not None or device is not None
        self.formats: dict[str, None] = {}
        """Of the files read: zip, torchscript, legacy, tar, safetensors or pickle."""
        self.metadata: dict[str, str] = {}
        """The text that safetensors files hold beside their tensors."""
        self.foreign_names: dict[str, None] = {}
        """Each class or function named that is neither harmless nor registered, in order."""
        self.type_tags: list[tuple[Any, str]] = []
        """The lists and dicts whose type the file records, with the text of that type."""

    def aside(self, access: Access) -> Reading:
        """Return a reading of arrays whose findings are not ours, under the same limits."""
        other = Reading(access, encoding=self.encoding)
        other.nesting = copy.copy(self.nesting)
        return other

    def maps(self, source: Source) -> bool:
        """Whether the data of `source` is to be mapped copy-on-write."""
        return self.access in _MAPPED and source.is_mappable

    def info_for(self, location: str, requires_grad: bool = False) -> TensorInfo:
        """Return the facts about a tensor from `location`. One that was placed anew forgets it."""
        return _plain_info("cpu" if self._is_placed else location, requires_grad)

    def _to_device(self, storage: Any, location: str) -> Any:
        return move_storage(storage, str(self.device))

    def adopt(self, array: Array, location: str = "cpu") -> Any:
        """Return an array as the kind of tensor that was asked for, on the device for it."""
        if self.torch is None:
            return array
        tensor = to_torch(array)
        if self.place is None:
            return tensor
        storage = self.place(tensor.untyped_storage(), location)
        empty = self.torch.empty(0, dtype=tensor.dtype, device=storage.device)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@lru_cache(maxsize=256)
def _plain_info(location: str, requires_grad: bool) -> TensorInfo:
    try:
        device = Device(location)
    except ConversionError:  # a backend that is not part of torch
        device = Device("privateuseone")
    if device == CPU and not requires_grad:
        return PLAIN
    return TensorInfo(requires_grad=requires_grad, device=device)


def move_storage(storage: Any, location: str) -> Any:
    """Return an untyped CPU storage on the device `location`."""
    if location.partition(":")[0] == "cpu":
        return storage
    try:
        return require_torch().serialization.default_restore_location(storage, location)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UsageError(f"cannot put a tensor on {brief(location)}: {error}") from None


def _checked_device(device: object, tensors: str) -> Device | None:
    try:
        wanted = Device(device)
    except ConversionError as error:
        raise UsageError(str(error)) from None
    if wanted.type == "cpu":
        return None
    if tensors == "numpy":
        raise UsageError(f'NumPy arrays live on the CPU; pass tensors="torch" to load to {wanted}')
    return wanted
