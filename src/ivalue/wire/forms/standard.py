"""Forms of the harmless classes of the standard library. Each module is imported on use."""

from __future__ import annotations

import datetime
import os
from types import NoneType, SimpleNamespace
from typing import Any

from ivalue import limits
from ivalue.errors import UnsupportedValueError, WireError, brief
from ivalue.wire.forms.table import (
    OPTIONAL_STR,
    Parts,
    Receiver,
    attributes_of,
    builds,
    harmless,
    named_pairs,
    refusal,
    takes,
)

_ZONE = (datetime.tzinfo, NoneType)


def _with_attributes(holder: Any, rest: list[Any]) -> Any:
    vars(holder).update(harmless(named_pairs(rest), type(holder), WireError))
    return holder


@takes(SimpleNamespace, "argparse.Namespace")
def _take_namespace(holder: Any) -> Parts:
    attributes = attributes_of(holder)
    harmless(vars(holder), type(holder), UnsupportedValueError)
    tag = "simple_namespace" if type(holder) is SimpleNamespace else "namespace"
    return Parts(tag, attributes=attributes)


@builds("simple_namespace", ...)
def _simple_namespace(receiver: Receiver, rest: list[Any]) -> Any:
    return _with_attributes(SimpleNamespace(), rest)


@builds("namespace", ...)
def _namespace(receiver: Receiver, rest: list[Any]) -> Any:
    from argparse import Namespace

    return _with_attributes(Namespace(), rest)


@takes(*(f"pathlib.{pure}{system}Path" for pure in ("", "Pure") for system in ("Posix", "Windows")))
def _take_path(path: Any) -> Parts:
    name = type(path).__name__
    return Parts("path", [str(path), "Windows" in name, "Pure" in name])


@builds("path", str, bool, bool)
def _path(receiver: Receiver, text: str, is_windows: bool, is_pure: bool) -> Any:
    import pathlib

    if not is_pure and is_windows == (os.name == "nt"):
        return pathlib.Path(text)
    return pathlib.PureWindowsPath(text) if is_windows else pathlib.PurePosixPath(text)


@takes(datetime.date)
def _take_date(date: datetime.date) -> Parts:
    return Parts("date", [date.year, date.month, date.day])


@builds("date", int, int, int)
def _date(receiver: Receiver, *fields: int) -> datetime.date:
    return datetime.date(*fields)


@takes(datetime.time)
def _take_time(time: datetime.time) -> Parts:
    fields = [time.hour, time.minute, time.second, time.microsecond, time.tzinfo]
    return Parts("time", [time.fold, *fields])


@builds("time", int, int, int, int, int, _ZONE)
def _time(receiver: Receiver, fold: int, *fields: Any) -> datetime.time:
    return datetime.time(*fields, fold=fold)


@takes(datetime.datetime)
def _take_datetime(moment: datetime.datetime) -> Parts:
    return Parts("datetime", [moment.date(), moment.timetz()])


@builds("datetime", datetime.date, datetime.time)
def _datetime(receiver: Receiver, date: datetime.date, time: datetime.time) -> datetime.datetime:
    return datetime.datetime.combine(date, time)


@takes(datetime.timedelta)
def _take_timedelta(span: datetime.timedelta) -> Parts:
    return Parts("timedelta", [span.days, span.seconds, span.microseconds])


@builds("timedelta", int, int, int)
def _timedelta(receiver: Receiver, *fields: int) -> datetime.timedelta:
    return datetime.timedelta(*fields)


@takes(datetime.timezone)
def _take_timezone(zone: datetime.timezone) -> Parts:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    is_named = name != datetime.timezone(offset).tzname(None)
    return Parts("timezone", [offset, name if is_named else None])


@builds("timezone", datetime.timedelta, OPTIONAL_STR)
def _timezone(receiver: Receiver, offset: datetime.timedelta, name: str | None) -> Any:
    return datetime.timezone(offset) if name is None else datetime.timezone(offset, name)


@takes("zoneinfo.ZoneInfo")
def _take_zone(zone: Any) -> Parts:
    if zone.key is None:
        raise refusal(zone, ": it has no key")
    return Parts("zone", [zone.key])


@builds("zone", str)
def _zone(receiver: Receiver, key: str) -> Any:
    from ivalue.values.time_zones import find_zone

    if (zone := find_zone(key)) is None:
        raise WireError(f"this system has no time zone {brief(key)}")
    return zone


@takes("decimal.Decimal")
def _take_decimal(number: Any) -> Parts:
    return Parts("decimal", [str(number)])


@builds("decimal", str)
def _decimal(receiver: Receiver, text: str) -> Any:
    from decimal import Decimal

    limits.current().check("integer_bits", len(text), "the length of a decimal")
    return Decimal(text)


@takes("fractions.Fraction")
def _take_fraction(number: Any) -> Parts:
    return Parts("fraction", [number.numerator, number.denominator])


@builds("fraction", int, int)
def _fraction(receiver: Receiver, numerator: int, denominator: int) -> Any:
    from fractions import Fraction

    receiver.budget.spend_bytes(numerator.bit_length() + denominator.bit_length())
    return Fraction(numerator, denominator)


@takes("uuid.UUID")
def _take_uuid(identifier: Any) -> Parts:
    return Parts("uuid", [identifier.bytes])


@builds("uuid", bytes)
def _uuid(receiver: Receiver, data: bytes) -> Any:
    from uuid import UUID

    return UUID(bytes=data)


@takes("array.array")
def _take_typed_array(items: Any) -> Parts:
    # By item, not as bytes: the size of an item depends on the platform.
    return Parts("typed_array", [items.typecode], enumerate(items))


@builds("typed_array", str, ...)
def _typed_array(receiver: Receiver, code: str, items: list[Any]) -> Any:
    from array import array

    return array(code, items)


@takes("random.Random")
def _take_random(generator: Any) -> Parts:
    return Parts("random", generator.getstate())


@builds("random", int, tuple, (float, NoneType))
def _random(receiver: Receiver, *state: Any) -> Any:
    from random import Random

    generator = Random(0)
    generator.setstate(state)
    return generator
