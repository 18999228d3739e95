"""Where a kernel may differ from torch's."""

# The positions of results whose values torch leaves open. Their dtypes and shapes are compared.
UNSPECIFIED_RESULTS = {
    # Uninitialised memory.
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "empty_permuted"), (0,)),
    **dict.fromkeys(("new_empty", "new_empty_strided", "resize_", "resize_as_"), (0,)),
    # Which of several equal elements is meant. The stable sorts have a test of their own.
    **dict.fromkeys(("topk", "kthvalue", "mode", "sort"), (1,)),
    # What the backward pass needs, which torch fills in only on some of its paths.
    **dict.fromkeys(("embedding_bag", "_embedding_bag"), (2, 3)),
    # The signs of vectors.
    **dict.fromkeys(("linalg_svd", "svd"), (0, 2)),
    "linalg_eigh": (1,),
    "linalg_eig": (0, 1),
    "linalg_eigvals": (0,),
}

# Samples that count as failed, and are known to: by operator, how the problem starts, and what
# it or the call must mention.
_NARROW = (("values", "float16"),)  # torch rounds as it goes, and we compute in float32
KNOWN_DIFFERENCES = {
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "histc"), _NARROW),
    **dict.fromkeys(
        ("matrix_exp", "linalg_matrix_exp", "soft_margin_loss", "linalg_vecdot"), _NARROW
    ),
    # Torch's sort of many narrow elements is not stable.
    "argsort": (*_NARROW, ("values", "bool"), ("values", "uint8")),
    # At a pole of the trigamma function torch gives a large number, and we infinity.
    **dict.fromkeys(("polygamma", "special_polygamma"), (("values: got [inf", ""),)),
    # Torch's differences of unsigned integers wrap around.
    **dict.fromkeys(("margin_ranking_loss", "cosine_embedding_loss"), (("values", "uint8"),)),
    # Torch rounds float32 weights before it widens them.
    "cov": (("values", "'aweights': 'float32"),),
    # Torch leaves out what its backward pass will not need.
    "embedding_bag": (("shape", "in result"),),
    # An array cannot move to other memory.
    **dict.fromkeys(("as_strided", "resize", "resize_as"), (("raised: an array", ""),)),
    "addbmm": (("raised: cannot write a result of shape", ""),),
    # Torch leaves `out` empty when it transforms one dimension.
    **dict.fromkeys(("fft_ihfft2", "fft_ihfftn"), (("shape", "'out'"),)),
    # Refusals of torch's that guard nothing here.
    **dict.fromkeys(("abs", "float_power", "normal"), (("accepted", ""),)),
    "cat": (("accepted: unsupported operation", ""),),
    "group_norm": (("accepted: Expected", "to be greater than 0, got 0"),),  # from torch 2.14
}
