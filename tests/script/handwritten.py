"""Archives written by hand, for what current torch never writes. Tests without torch use them."""

import io
import pickle
import textwrap
import zipfile


def zipped(records, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, content in records.items():
            archive.writestr(f"model/{name}", content)
    return buffer.getvalue()


def instance(name, state):
    """Return the opcodes of an object, given its state as opcodes or as a plain value."""
    if not isinstance(state, bytes):
        state = pickle.dumps(state, 2)[2:-1]
    module, _, short = name.rpartition(".")
    return f"c{module}\n{short}\n".encode() + b")\x81" + state + b"b"


def fields(**opcodes):
    pairs = (b"X%c\0\0\0%s%s" % (len(name), name.encode(), code) for name, code in opcodes.items())
    return b"}(" + b"".join(pairs) + b"u"


def archive_from(members, state=None, *, others="", version=10):
    """Return an archive of one module, `M`, whose class has these `members`."""
    body = textwrap.indent(textwrap.dedent(members), "  ")
    source = f"class M(Module):\n  __parameters__ = []\n{body}\n{textwrap.dedent(others)}\n"
    return zipped(
        {
            "code/__torch__.py": source,
            "data.pkl": b"\x80\x02"
            + instance("__torch__.M", {} if state is None else state)
            + b".",
            "constants.pkl": b"\x80\x02).",
            "version": f"{version}\n",
        }
    )


def forward_of(signature, *lines, **options):
    body = "".join(f"  {line}\n" for line in lines)
    return archive_from(f"def forward(self: __torch__.M, {signature}:\n{body}", **options)
