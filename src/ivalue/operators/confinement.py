"""Which operators a graph from a file may not call."""

from __future__ import annotations

from ivalue.operators.schema_table import table_schemas
from ivalue.types.schema import FunctionSchema

# Torch's other namespaces serve its compilers and its process groups.
_COMPUTING_NAMESPACES = frozenset(
    {"aten", "prim", "profiler", "torchvision", "transformers", "prepacked", "mkldnn_prepacked"}
    | {"quantized", "quantized_decomposed", "_quantized", "quantization", "sparse"}
)
_FILES = ("aten::save", "aten::from_file")
_PYTHON_AND_NETWORK = ("prim::PythonOp", "prim::IgnoredPythonOp", "prim::rpc_")
# These trust the sizes or indices that they are given, so they can read any memory.
_UNCHECKED_MEMORY = (
    "aten::_reshape_alias",
    "aten::_unsafe_index",
    "aten::_unsafe_masked_index",
    "aten::_nested_view_from_",
    "aten::_sparse_coo_tensor_",
    "aten::_sparse_compressed_tensor_",
    *(f"aten::_sparse_{layout}_tensor_unsafe" for layout in ("csr", "csc", "bsr", "bsc")),
)


def reaches_outside(schema: FunctionSchema) -> bool:
    """Whether one of torch's operators touches files, the network, Python or unchecked memory.

    Operators that the program registered or imported are its own choice, and are allowed.
    """
    if schema.name.startswith((*_FILES, *_PYTHON_AND_NETWORK, *_UNCHECKED_MEMORY)):
        return True
    namespace = schema.name.partition("::")[0]
    return namespace not in _COMPUTING_NAMESPACES and bool(table_schemas(schema.name))
