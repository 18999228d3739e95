"""Run commands in this process, and check that what they print is only text."""

import contextlib
import io
import json

from ivalue import cli


def assert_is_text(text):
    assert text.replace("\n", "").isprintable(), f"control codes in {text[:200]!r}"


def command(*arguments):
    """Return the exit status and the output, which is printable, and strict JSON if asked for."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main(list(map(str, arguments)))
    printed = out.getvalue() + err.getvalue()
    assert_is_text(printed)
    for exhaustion in "out of memory", "Unable to allocate", "File too large":
        assert exhaustion not in printed, printed[-200:]
    if "--json" in arguments and out.getvalue():
        json.loads(out.getvalue(), parse_constant={}.__getitem__)
    return status, printed
