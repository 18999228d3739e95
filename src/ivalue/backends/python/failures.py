"""Turn what compiled code raises into an error that shows the model's own source.

A run pays nothing for this: the traceback says which generated lines were under way, and each
generated function has a table of the nodes that its lines came from.
"""

from __future__ import annotations

from typing import NamedTuple

from ivalue.errors import Error, MissingOperatorError, OperatorError, ScriptError, brief, printable
from ivalue.ir.locations import Location
from ivalue.ir.operations import Operation
from ivalue.tensors.tensor_record import TensorRecord

LINE_TABLE = "sites"
_MOST_LINES = 40
_HEADING = "Traceback of the model (most recent call last):"


class Site(NamedTuple):
    """What is kept of a node once it has been compiled."""

    kind: str
    location: Location | None
    operation: Operation | None


def _sites_of(error: Exception) -> tuple[list[Site], bool]:
    """Return the nodes that were under way, and whether the error came from the user's code."""
    sites: list[Site] = []
    trace, is_users = error.__traceback__, False
    while trace is not None:
        frame = trace.tb_frame
        if frame.f_code.co_filename.startswith("<ivalue graph"):
            site: Site | None = frame.f_globals[LINE_TABLE][trace.tb_lineno - 1]
            sites += [site] if site else []
        elif sites and not frame.f_globals.get("__name__", "ivalue.").startswith("ivalue."):
            operation = sites[-1].operation
            is_users |= operation.is_users if operation else sites[-1].kind != "aten::warn"
        trace = trace.tb_next
    return sites, is_users


def note_place(error: Exception) -> None:
    """Add the innermost place in the model's source to an error that must keep its class."""
    is_noted = any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ()))
    if not is_noted and (place := _place(_sites_of(error)[0])):
        error.add_note("\n".join(map(printable, place.strip().split("\n"))))


def explained(error: Exception) -> Exception:
    """Return the error to raise in place of one that came out of compiled code."""
    sites, is_users = _sites_of(error)
    place = _place(sites)
    if (is_users and not isinstance(error, RecursionError)) or isinstance(error, Warning):
        error.add_note("\n".join(map(printable, place.strip().split("\n"))))
        return error
    is_refusal = isinstance(error, OperatorError) and not isinstance(error, MissingOperatorError)
    if isinstance(error, Error) and not is_refusal:
        error.args = (f"{error.args[0] if error.args else ''}{place}",)
        return error
    return ScriptError(_message(error, sites[-1] if sites else None) + place)


def _message(error: Exception, site: Site | None) -> str:
    if isinstance(error, KeyError) and error.args:
        is_attribute = site is not None and site.kind == "prim::GetAttr"
        text = f"{'no such attribute' if is_attribute else 'KeyError'}: {brief(error.args[0])}"
    elif isinstance(error, AttributeError) and isinstance(error.obj, TensorRecord):
        text = f"expected a dense tensor, got {error.obj!r}"
    elif isinstance(error, Error) or type(error) is RuntimeError:
        text = str(error)
    else:
        text = f"{type(error).__name__}: {error}"
    if site is None:
        return text
    return f"{text}\n  in {site.operation.schema.full_name if site.operation else site.kind}"


def _place(sites: list[Site]) -> str:
    if len(sites) > _MOST_LINES:
        sites = [*sites[:5], *sites[-15:]]
    lines = "\n".join(site.location.describe() for site in sites if site.location).splitlines()
    if len(lines) > _MOST_LINES:
        lines[10:-30] = ["..."]
    listed = "".join(f"\n  {line}" for line in lines)
    return listed and f"\n{_HEADING}{listed}"
