"""How a command tells of an error: one message on standard error, with no traceback."""

from __future__ import annotations

import sys

from ivalue.errors import Error, printable


def report_failure(command: str, error: Exception) -> None:
    if isinstance(error, Error):
        message = str(error)
    elif isinstance(error, OSError) and error.strerror and error.filename and not error.filename2:
        message = printable(f"{error.filename}: {error.strerror}")
    else:
        message = printable(str(error)) or "out of memory"
    print(f"ivalue {command}: {message}", file=sys.stderr)
