"""The bytes of `ivalue.dumps`. What decodes must encode again."""

import ivalue
from tests.wire.samples import MANY_TUPLES, SUBCLASSES, samples

MANY_ROWS = [{"a": [n % 9, "b"], "c": (n % 9, None)} for n in range(90)]


def seeds():
    for value in *samples().values(), *SUBCLASSES, MANY_TUPLES, MANY_ROWS:
        yield ivalue.dumps(value)


def check(data):
    ivalue.dumps(ivalue.loads(data, tensors="numpy"))
