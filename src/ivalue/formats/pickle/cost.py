"""Estimate the work of a compressed pickle before it is run."""

from __future__ import annotations

from ivalue import limits

# These put one number, constant or earlier value on the stack.
_LIGHT = b"GJKMNhj\x80\x88\x89"
_LIGHT_PER_HEAVY = 8
_OPERANDS_PER_BYTE = 6
_HEAVY = b"()012BCFILPQRSTUVX]abcdegilopqrstu}" + bytes(range(0x81, 0x99)).translate(None, _LIGHT)
_OPERANDS = bytes(range(0x100)).translate(None, _LIGHT + _HEAVY)


def instruction_cost(pickle: bytes) -> int:
    """Return a bound on the number of instructions, of which the light ones count for less.

    A byte that is no instruction can only be an operand, and costs no more than a tensor's byte.
    What compresses best is arrays and lists of zeros or ones, which consist of little else.
    """
    codes = pickle.translate(None, _OPERANDS)
    heavy = len(codes.translate(None, _LIGHT))
    # Protocol 2 writes an array as UTF-8, in which this pair is a byte of every 1.0.
    return heavy + (len(codes) - heavy - pickle.count(b"\xc2\x80")) // _LIGHT_PER_HEAVY


def budgeted_size(pickle: bytes) -> int:
    """Return how many bytes of input a pickle counts for in the budget of a load.

    Operands, which may have been inflated from almost nothing, pay only for their own copying.
    """
    if len(pickle) <= limits.current().parsed_floor_bytes:
        return len(pickle)
    return min(
        len(pickle), instruction_cost(pickle) * _LIGHT_PER_HEAVY + len(pickle) // _OPERANDS_PER_BYTE
    )
