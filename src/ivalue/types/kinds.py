"""The tags that tell one sort of value from another."""

from enum import Enum, auto

from ivalue.stored import stable_name


@stable_name("ivalue")
class Kind(Enum):
    """What an IValue holds."""

    NONE = auto()
    TENSOR = auto()
    STORAGE = auto()
    DOUBLE = auto()
    COMPLEX = auto()
    INT = auto()
    BOOL = auto()
    STRING = auto()
    BLOB = auto()
    TUPLE = auto()
    LIST = auto()
    DICT = auto()
    DEVICE = auto()
    STREAM = auto()
    GENERATOR = auto()
    FUTURE = auto()
    ENUM = auto()
    OBJECT = auto()
    CAPSULE = auto()
    OPAQUE = auto()

    # Enum hashes its members in Python, which shows wherever a kind is looked up.
    __hash__ = object.__hash__
