"""The bytes of `ivalue.dumps`. What decodes must encode again."""

import ivalue
from tests.wire.samples import samples


def seeds():
    for value in samples().values():
        yield ivalue.dumps(value)


def check(data):
    ivalue.dumps(ivalue.loads(data, tensors="numpy"))
