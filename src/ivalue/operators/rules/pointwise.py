"""Operators that work element by element, with broadcasting and torch's promotion."""

from __future__ import annotations

from ivalue.operators.rules.call import Call, Shape
from ivalue.operators.rules.numbers import keeping_number
from ivalue.operators.rules.table import (
    BOOL,
    INT32,
    DtypeRule,
    broadcast_of,
    common_dtype,
    complex_valued,
    floating,
    promoted,
    real,
    rule,
    same_dtype,
    several,
    tensor,
)
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.schema import without_optional

# Beside the tensors, these numbers are operands. Others, such as `alpha`, do not promote.
_NUMBER_OPERANDS = frozenset({"self", "other", "exponent", "min", "max", "x", "n"})


def _tensor_keys(call: Call) -> list[str]:
    arguments = call.schema.arguments
    return [it.name for it in arguments if without_optional(it.type) is model.TENSOR]


def broadcast_all(call: Call) -> Shape:
    return broadcast_of(*_tensor_keys(call))(call)


def promote_all(call: Call) -> DType:
    return common_dtype(map(call.raw, {*_tensor_keys(call), *_NUMBER_OPERANDS}))


def _pointwise(names: str, dtype: DtypeRule) -> None:
    rule(names, tensor(broadcast_all, dtype))


def _quotient(call: Call) -> DType:
    return promote_all(call) if call.has("rounding_mode") else floating(promote_all)(call)


def _double(call: Call) -> DType:
    return DType.complex128 if promote_all(call).category == "complex" else DType.float64


_POLYNOMIALS = [
    *(f"{shifted}chebyshev_polynomial_{it}" for shifted in ("", "shifted_") for it in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he"),
    *("laguerre_polynomial_l", "legendre_polynomial_p"),
]

rule(
    "add sub subtract rsub mul multiply floor_divide remainder neg negative",
    keeping_number(tensor(broadcast_all, promote_all)),
)
rule("div divide", keeping_number(tensor(broadcast_all, _quotient)))
_pointwise(
    """_add_relu addcdiv addcmul fmod gcd lcm pow fmax fmin maximum minimum max.other min.other
    clamp clip clamp_max clamp_min heaviside nextafter hypot logaddexp logaddexp2
    __and__ __or__ __xor__ __lshift__ __rshift__ bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift""",
    promote_all,
)
_pointwise(
    """bitwise_not ceil floor fix frac round special_round trunc sgn sign nan_to_num positive lerp
    conj _conj conj_physical _conj_physical resolve_conj resolve_neg masked_fill
    celu elu gelu hardshrink softshrink hardsigmoid hardswish hardtanh log_sigmoid mish relu relu6
    selu silu leaky_relu rrelu softplus threshold""",
    same_dtype,
)
_pointwise(
    f"""true_divide ldexp reciprocal rsqrt sqrt acos acosh arccos arccosh arcsin arcsinh arctan
    arctanh asin asinh atan atanh cos cosh deg2rad rad2deg exp exp2 expm1 log log10 log1p log2
    sigmoid sin sinc sinh tan tanh arctan2 atan2 copysign xlogy logit erf erfc erfinv digamma i0
    lgamma igamma igammac mvlgamma polygamma special_exp2 special_expit special_expm1
    special_log1p special_sinc special_xlog1py special_xlogy special_logit special_erf special_erfc
    special_erfcx special_erfinv special_log_ndtr special_ndtr special_ndtri special_digamma
    special_entr special_gammaln special_i0 special_i0e special_i1 special_i1e special_psi
    special_modified_bessel_i0 special_modified_bessel_i1 special_gammainc special_gammaincc
    special_zeta special_multigammaln special_polygamma special_spherical_bessel_j0
    {" ".join(f"special_{name}" for name in _POLYNOMIALS)}""",
    floating(promote_all),
)
_pointwise(
    """eq ne ge gt le lt greater greater_equal less less_equal not_equal logical_and logical_or
    logical_xor logical_not isfinite isinf isnan isneginf isposinf isreal signbit isclose""",
    BOOL,
)
_pointwise("abs absolute real imag prim:: abs", real(same_dtype))
_pointwise("angle", real(floating(same_dtype)))
_pointwise("complex polar", complex_valued(same_dtype))
_pointwise("square", lambda call: common_dtype([call.raw(0), 2]))
_pointwise("float_power", _double)
_pointwise("where.self where.Scalar where.ScalarOther where.ScalarSelf", promoted("self", "other"))
rule("frexp", several(tensor(), tensor(dtype=INT32)))
