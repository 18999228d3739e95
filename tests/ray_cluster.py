"""Run a program that starts Ray, in such a way that it cannot reach outside this machine.

By default Ray asks for cloud metadata, probes a public address and reports usage. Each of those is
switched off here, and the program runs in a network namespace that has only loopback.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

# The first process of the PID namespace takes all of Ray's others with it when it ends.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_ISOLATED = [*_UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh", sys.executable]
_LIST_INTERFACES = "import socket; print(*(name for _, name in socket.if_nameindex()))"

START_RAY = (
    "import ray\nray.init(num_cpus=1, include_dashboard=False, object_store_memory=200_000_000)\n"
)
"""The first lines of a program for `run_with_ray`."""


def _has_only_loopback():
    if shutil.which("unshare") is None:
        return False
    probe = subprocess.run([*_ISOLATED, "-c", _LIST_INTERFACES], capture_output=True, text=True)
    return probe.stdout.split() == ["lo"]


def run_with_ray(script, *arguments):
    """Run the Python file `script` and return what it printed; skip where it cannot be isolated.

    The script must pass `include_dashboard=False` to `ray.init`, as `START_RAY` does.
    """
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if not _has_only_loopback():
        pytest.skip("cannot make a network namespace that has only loopback")
    # Not pytest's own folder: the paths of Ray's sockets must stay under 107 bytes.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [*_ISOLATED, *map(str, (script, *arguments))]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
