"""Write the index that says which family registers each kernel.

Run it after adding a kernel: `python scripts/generate_kernel_index.py`.
"""

import sys
import traceback
from collections import defaultdict
from pathlib import Path

from ivalue.kernels import catalog
from ivalue.operators import kernel_table


def index_text():
    """Load every family, in a process that has loaded none, and note what each one registers."""
    families, add_kernel = defaultdict(list), kernel_table.add_kernel

    def note(name, entry):
        # Families import one another, so the innermost import is the one at work.
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        module = next(frame for frame in stack if frame.f_code.co_name == "<module>")
        families[module.f_globals["__name__"].removeprefix("ivalue.kernels.")].append(name)
        add_kernel(name, entry)

    kernel_table.add_kernel = note
    catalog.load_all()
    return "".join(
        f"{family} {' '.join(sorted(families[family]))}\n" for family in sorted(families)
    )


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else catalog.INDEX_PATH).write_text(index_text(), "utf-8")
