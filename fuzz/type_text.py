"""The text of types: whatever parses must print, and parse back to itself."""

from ivalue import parse_type


def seeds():
    yield b"Dict[str, Optional[Tuple[int, List[Tensor]]]]"
    yield b"Dict(str, (Scalar, Tensor?[], int[2]?))"
    yield b"Union[int, str, None] | Future(t)"
    yield b"Float(2, *, SS(-2), strides=[3, 1], requires_grad=0, device=cuda:0)"
    yield b'NamedTuple<a.B: x: Enum<a.C: int>, "y\\303\\251": Class<"z">>'
    yield b"Interface<a.I: f(int, __torch__.M) -> BroadcastingList2[float]>"


def check(data):
    parsed = parse_type(data.decode(errors="replace"))
    assert str(parsed) and parsed.schema_str
    assert parse_type(parsed.exact_str).exact_str == parsed.exact_str
