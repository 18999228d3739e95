"""Rewrite the last section of docs/operators.md from the registry and from all of torch's op_db.

Run it from the root of the project: `python -m scripts.generate_operator_docs`. It takes minutes.
"""

import math
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

import torch

from ivalue.kernels.catalog import families
from ivalue.operators.kernel_table import all_kernels, find_kernel
from ivalue.operators.schema_table import operator_name, table_names, table_schemas
from tests.kernels import op_db

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
HEADING = "## The operators\n"
WIDTH = 100


def operators_by_family():
    names = defaultdict(set)
    for overload, family in families().items():
        names[family].add(operator_name(overload))
    return names


def family_of(overload):
    """A derived overload counts for the family of the operator that it comes from."""
    name = operator_name(overload)
    stems = {name, name.replace("::__i", "::__"), name.removesuffix("_")}
    stems |= {name.removesuffix("_copy"), name.removesuffix("_") + "_functional"}
    related = [known for known in all_kernels() if operator_name(known) in stems]
    on_tensors = (families()[known] for known in related if not is_builtin(families()[known]))
    return families().get(overload) or next(on_tensors)


def is_builtin(family):
    return family.startswith("builtins.")


def measure():
    """Return the calls and the passes of each overload, and the calls that found no kernel."""
    calls, passes, missing = Counter(), Counter(), 0
    for op in op_db.entries():
        mirror = op_db.run_entry(op)
        calls.update(outcome.overload for outcome in mirror.outcomes)
        passes.update(outcome.overload for outcome in mirror.outcomes if not outcome.problem)
        missing += len(mirror.missing)
        for failure in op_db.unexplained(mirror.failures)[:2]:
            print(failure)
    return calls, passes, missing


def share(part, whole):
    """Round down, so that 100% means all."""
    return f"{math.floor(10_000 * part / whole) / 100:g}%" if whole else ""


def section(calls, passes, missing):
    names = operators_by_family()
    on_tensors = set().union(*(names[family] for family in names if not is_builtin(family)))
    overloads = [schema.full_name for name in table_names() for schema in table_schemas(name)]
    derived = sum(name not in all_kernels() and find_kernel(name) is not None for name in overloads)
    total, passed = calls.total(), passes.total()
    paragraphs = [
        f"There are kernels for {len(on_tensors)} tensor operators, counting each alias. With "
        f"TorchScript's built-in functions they have {len(all_kernels()):,} overloads. Another "
        f"{derived:,}, such as the in-place forms, are derived from those.",
        "They are tested on `op_db`, the sample and error inputs of torch's own tests. In torch "
        f"{torch.__version__.partition('+')[0]} those make {total + missing:,} calls on dense "
        f"tensors, in the dtypes {', '.join(op_db.DTYPES)}. {total:,} of the calls have a kernel "
        f"here, and **{share(passed, total)}** of those pass ({share(passed, total + missing)} of "
        "all). Most [intended differences](differences.md#operators-on-numpy) count as failures. "
        "Values are not compared where torch leaves them open: random numbers, empty tensors, "
        "ties, and the signs of eigenvectors.",
        "The table gives those calls, and the share that passes, for each family of kernels. Names "
        "without a namespace are in `aten`. `python -m scripts.generate_operator_docs` writes this "
        "section.",
    ]
    lines = [
        HEADING,
        *(textwrap.fill(text, WIDTH, break_on_hyphens=False) + "\n" for text in paragraphs),
        "| Family | Calls | Pass | Operators |",
        "|---|--:|--:|---|",
    ]
    family_calls, family_passes = Counter(), Counter()
    for overload, count in calls.items():
        family_calls[family_of(overload)] += count
        family_passes[family_of(overload)] += passes[overload]
    for family in sorted(names, key=lambda family: (is_builtin(family), family)):
        count = family_calls[family]
        listed = " ".join(f"`{name.removeprefix('aten::')}`" for name in sorted(names[family]))
        cells = family.replace("_", " ").replace(".", ": "), f"{count:,}" if count else ""
        lines.append(f"| {' | '.join(cells)} | {share(family_passes[family], count)} | {listed} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    generated = section(*measure())
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADING)[0] + generated, "utf-8")
