"""Importing this module registers every kernel."""

import os
from importlib import import_module

for _file in sorted(os.listdir(os.path.dirname(__file__))):
    if _file.endswith(".py") and _file != "__init__.py":
        import_module(f"ivalue.kernels.{_file.removesuffix('.py')}")
