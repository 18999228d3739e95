"""Run code or commands in a new interpreter in which torch cannot be imported."""

import subprocess
import sys

_HIDE_TORCH = "import sys; sys.modules['torch'] = None\n"


def run_without_torch(code, *arguments, check=True, timeout=300, **options):
    command = [sys.executable, "-c", _HIDE_TORCH + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def cli_without_torch(*arguments, **options):
    code = "from ivalue.cli import main; sys.exit(main())"
    return run_without_torch(code, *arguments, check=False, **options)
