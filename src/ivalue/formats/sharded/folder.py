"""Find the files that an index names, and only inside its own folder."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath

from ivalue.errors import FormatError, MissingFileError, brief


class Folder:
    """The folder of one index."""

    def __init__(self, index: Path) -> None:
        self._path = index.parent
        self._real = Path(os.path.realpath(self._path))
        # In the Hugging Face cache, the index and its shards are all links into one other folder.
        self._linked = Path(os.path.realpath(index)).parent
        self._found: dict[str, Path] = {}

    def find(self, name: object) -> Path:
        """Return the real path of the regular file `name`. Each spelling gives the same path."""
        if not isinstance(name, str):
            raise FormatError(f"expected the name of a shard, got {brief(name)}")
        if name not in self._found:
            self._found[name] = self._resolve(name)
        return self._found[name]

    def _resolve(self, name: str) -> Path:
        spelled = PureWindowsPath(name)  # knows both separators, and drives
        if not name.isprintable() or spelled.anchor or ".." in spelled.parts:
            raise FormatError(f"the shard {brief(name)} does not lie inside the folder")
        real = Path(os.path.realpath(self._path.joinpath(*spelled.parts)))
        if not real.is_relative_to(self._real) and real.parent != self._linked:
            raise FormatError(f"the shard {brief(name)} is a link that leads out of the folder")
        if not os.path.exists(real):
            raise MissingFileError(f"the shard {brief(name)} is missing")
        if not real.is_file():
            raise FormatError(f"the shard {brief(name)} is not a regular file")
        return real
