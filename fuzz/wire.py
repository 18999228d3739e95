"""The bytes of `ivalue.dumps`. What decodes must encode again."""

import ivalue
from tests.wire.samples import MANY_TUPLES, SUBCLASSES, samples


def seeds():
    for value in *samples().values(), *SUBCLASSES, MANY_TUPLES:
        yield ivalue.dumps(value)


def check(data):
    ivalue.dumps(ivalue.loads(data, tensors="numpy"))
