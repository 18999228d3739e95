"""Compare what the rule of an operator says of a call with what the call gave."""

import itertools

from ivalue.operators.abstract import NumberTensor, abstract_of
from ivalue.types import ListType, TensorType, Type, model
from ivalue.types.sizes import SymInt, substitute, symbol
from ivalue.values.type_checks import is_of_type

# Their rank, or the length of their list, depends on a size.
RANK_DEPENDS_ON_SIZES = ("aten::squeeze", "aten::linalg_solve")
NEVER_SIZES = {"dim", "dims", "reduction", "n", "k", "offset", "diagonal"}


def holds(claim, actual, values):
    """Whether a value is as claimed. A symbol that is not in `values` takes its first value."""
    if isinstance(claim, NumberTensor):
        return holds(claim.type, actual, values) and holds(claim.value, int(actual), values)
    if isinstance(claim, TensorType):
        found = abstract_of(actual)
        if not isinstance(found, TensorType):
            return claim is model.TENSOR
        is_shaped = claim.shape is None or holds(list(claim.shape), list(found.shape), values)
        return claim.dtype in (None, found.dtype) and is_shaped
    if isinstance(claim, ListType):
        return all(holds(claim.item, item, values) for item in actual)
    if isinstance(claim, Type):
        return is_of_type(actual, claim) or (claim is model.SCALAR and type(actual) is bool)
    if isinstance(claim, list | tuple):
        pairs = zip(claim, actual, strict=False)
        return len(claim) == len(actual) and all(
            (want is None and type(got) is int) or holds(want, got, values) for want, got in pairs
        )
    if isinstance(claim, SymInt):
        if claim.atom and not claim.atom.function:
            values.setdefault(min(claim.symbols), actual)
        if not claim.symbols <= values.keys():
            assert all(name.startswith("u") for name in claim.symbols - values.keys())
            return claim.low <= actual <= claim.high
        return claim.low <= actual == substitute(claim, values)
    return claim == actual


def tensor_claims(claim):
    if isinstance(claim, list | tuple):
        return [it for item in claim for it in tensor_claims(item)]
    claim = claim.item if isinstance(claim, ListType) else claim
    return [claim] if isinstance(claim, TensorType) else []


class Symbolic:
    """Puts symbols in place of sizes: one for each place, or one for each value."""

    def __init__(self, by_value):
        self.values, self.by_value, self.count = {}, by_value, itertools.count()

    def size(self, size):
        name = f"s{size if self.by_value else next(self.count)}".replace("-", "m")
        self.values[name] = size
        return symbol(name, signed=size < 0)

    def fresh(self, signed):
        return symbol(f"u{next(self.count)}", signed=signed)

    def of(self, value, is_size=False):
        if isinstance(value, list | tuple):
            return [self.of(item, is_size) for item in value]
        if isinstance(value, TensorType) and value.shape is not None:
            return TensorType(value.dtype, tuple(map(self.size, value.shape)))
        return self.size(value) if is_size and type(value) is int else value


def takes_sizes(argument):
    text = argument.declared_type.schema_str
    return text.startswith("SymInt") and argument.name not in NEVER_SIZES


def blurred(value, how):
    """Return less of a tensor's type, or of a constant only its type."""
    if isinstance(value, list):
        return [blurred(item, how) for item in value]
    if not isinstance(value, TensorType):
        return value
    return TensorType(value.dtype) if how == "rank" else TensorType(None, value.shape)


def rule_facts(info, arguments, results, turn=0):
    """Yield what must hold of a rule for one call. `results` lists what each back end gave."""
    if info.rule is None or not info.schema.returns:
        return
    results = [[it] if len(info.schema.returns) == 1 else it for it in results]
    declared = info.schema.arguments

    def is_true(given, symbols):
        claims = info.infer(given, symbols.fresh)
        return claims, all(holds(claims, list(it), dict(symbols.values)) for it in results)

    claims, is_right = is_true(arguments, Symbolic(False))
    yield "rule", is_right
    known = [it.dtype is not None and it.shape is not None for it in tensor_claims(claims)[:1]]
    yield "rule says too little", all(known)
    if info.is_static and info.schema.name not in ("aten::index", "aten::arange"):
        is_fixed = [type(size) is int for it in tensor_claims(claims) for size in it.shape or ()]
        yield "rule leaves a size open", all(is_fixed)
    for by_value in False, True:
        symbols = Symbolic(by_value)
        pairs = zip(arguments, declared, strict=False)
        given = [symbols.of(it, by_value and takes_sizes(argument)) for it, argument in pairs]
        claims, is_right = is_true(given, symbols)
        yield "symbolic rule", is_right
        if all(known) and not by_value and not info.schema.name.startswith(RANK_DEPENDS_ON_SIZES):
            ranked = [it.dtype is not None and it.shape is not None for it in tensor_claims(claims)]
            yield "symbolic rule says too little", all(ranked[:1])
    for at, argument in enumerate(declared):
        for vague in blurred(arguments[at], ("rank", "dtype")[turn % 2]), argument.type:
            if vague is not arguments[at] and isinstance(vague, Type | list):
                given = [*arguments[:at], vague, *arguments[at + 1 :]]
                yield f"rule without {argument.name}", is_true(given, Symbolic(False))[1]
