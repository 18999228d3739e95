"""Which operators exist, and what runs each overload on each kind of tensor.

Schemas come from the table, from the program's own operators, and from an imported torch. The
registry only grows, so whatever a caller has found stays right; only a miss can go out of date.
"""

from __future__ import annotations

import threading
from typing import Literal

from ivalue.calls.torch_kernels import registered_schemas, torch_kernel
from ivalue.calls.torch_objects import from_torch_objects, holds_packed
from ivalue.errors import RegistrationError
from ivalue.operators.kernel_table import Function, Kernel, find_kernel
from ivalue.operators.schema_table import operator_name, table_names, table_schemas
from ivalue.operators.schemas import Schema

Backend = Literal["numpy", "torch"]

_registering = threading.Lock()
_user_schemas: dict[str, tuple[Schema, ...]] = {}
_user_kernels: dict[str, Kernel] = {}
_torch_kernels: dict[Schema, Kernel] = {}


def revision() -> int:
    """Return a number that grows whenever the program registers an operator."""
    return len(_user_kernels)


def schemas_of(name: str) -> tuple[Schema, ...]:
    """Return the overloads of an operator such as `aten::add`, in the order of resolution."""
    known = table_schemas(name) + _user_schemas.get(name, ())
    return known or tuple(registered_schemas(name))


def all_schemas_of(name: str) -> tuple[Schema, ...]:
    """Like `schemas_of`, with the overloads that only the imported torch adds to a known name."""
    known = schemas_of(name)
    names = {schema.overload_name for schema in known}
    return known + tuple(s for s in registered_schemas(name) if s.overload_name not in names)


def find_schema(full_name: str) -> Schema | None:
    """Return the schema of `aten::add.Tensor`, or of the default overload of `aten::relu`."""
    for listing in schemas_of, all_schemas_of:
        for schema in listing(operator_name(full_name)):
            if schema.full_name == full_name:
                return schema
    return None


def operator_names() -> list[str]:
    """Return the names of the operators of the table and of the program."""
    return sorted({*table_names(), *_user_schemas})


def is_user_kernel(schema: Schema, kernel: Kernel) -> bool:
    """Whether `kernel` is a function of the program's, whose errors and warnings are its own."""
    return _user_kernels.get(schema.full_name) is kernel


def find_implementation(schema: Schema, tensors: Backend) -> Kernel | None:
    """Return what runs an overload in a graph, on NumPy arrays or on torch tensors.

    `run` takes every argument by position, converted as `kernel_table` describes. Packed weights
    come back in our form on both back ends, since a module may keep them and then be saved.
    """
    kernel = find_eager_implementation(schema, tensors)
    if (
        kernel is None
        or tensors == "numpy"
        or not any(holds_packed(r.type) for r in schema.returns)
    ):
        return kernel
    return Kernel(lambda *values: from_torch_objects(kernel.run(*values)))


def find_eager_implementation(schema: Schema, tensors: Backend) -> Kernel | None:
    """Like `find_implementation`, but torch's kernels return torch's own objects."""
    user = _user_kernels.get(schema.full_name)
    ours = user or find_kernel(schema.full_name)
    if tensors == "numpy" or (ours is not None and ours.is_builtin):
        return ours
    if schema not in _torch_kernels and (run := torch_kernel(schema)) is not None:
        _torch_kernels[schema] = Kernel(run)
    return _torch_kernels.get(schema, user)


def add_operator(schema: Schema, run: Function) -> None:
    """Register a new overload, or supply the kernel that a known one lacks."""
    name = schema.full_name
    is_in_table = schema in table_schemas(schema.name)
    is_known = is_in_table or schema in registered_schemas(schema.name)
    with _registering:
        if name in _user_kernels or (is_in_table and find_kernel(name) is not None):
            raise RegistrationError(f"{name} has an implementation already")
        if not is_in_table:
            _user_schemas[schema.name] = (*_user_schemas.get(schema.name, ()), schema)
        # Torch tensors keep going to torch where it has the very same overload.
        _user_kernels[name] = Kernel(run, is_builtin=not is_known)
