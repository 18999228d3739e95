"""Fuzz one target with atheris. Further arguments, such as -max_total_time=600, go to libFuzzer."""

import contextlib
import pkgutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris

name, *flags = sys.argv[1:]
with atheris.instrument_imports(include=["ivalue"]):
    import ivalue

    for module in pkgutil.walk_packages(ivalue.__path__, "ivalue."):
        if not module.name.startswith(("ivalue.__main__", "ivalue.kernels", "ivalue.cli")):
            with contextlib.suppress(ImportError):  # helpers for optional packages
                import_module(module.name)
    target = import_module(f"fuzz.{name}")

folder = Path(tempfile.gettempdir(), "ivalue-fuzz", name)
(folder / "inputs").mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.seeds()):
    (folder / "inputs" / f"seed-{number}").write_bytes(seed)


def check(data):
    with contextlib.suppress(ivalue.Error):
        target.check(data)


defaults = ["-timeout=10", "-rss_limit_mb=2048", f"-artifact_prefix={folder}/"]
atheris.Setup([name, *defaults, *flags, str(folder / "inputs")], check)
atheris.Fuzz()
