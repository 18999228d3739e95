"""Check that a received value is of a type, as it stands: nothing is converted."""

from __future__ import annotations

from typing import Any

from ivalue.errors import WireError
from ivalue.types.model import Type
from ivalue.values.type_checks import TypeChecker


def require_type(checker: TypeChecker, value: Any, wanted: Type) -> None:
    """Raise WireError, with the path, unless `value` is a `wanted`."""
    if (found := checker.mismatch(value, wanted)) is not None:
        raise WireError(str(found)).at(*found.path)
