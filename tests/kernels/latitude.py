"""Where a kernel may differ from torch's."""

# The positions of results whose values torch leaves open. Their dtypes and shapes are compared.
UNSPECIFIED_RESULTS = {
    # Uninitialised memory.
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "empty_permuted"), (0,)),
    **dict.fromkeys(("new_empty", "new_empty_strided"), (0,)),
    # Which of several equal elements is meant.
    **dict.fromkeys(("topk", "kthvalue"), (1,)),
    # The signs of vectors.
    **dict.fromkeys(("linalg_svd", "svd"), (0, 2)),
    "linalg_eigh": (1,),
    "linalg_eig": (0, 1),
    "linalg_eigvals": (0,),
}

# Operators that fail some samples, each with the start of the problem and its reason.
KNOWN_DIFFERENCES = {}
