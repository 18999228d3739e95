"""`ivalue diff`: compare two files."""

from __future__ import annotations

import argparse
from functools import partial

from ivalue.api.comparing_files import Side, compare_files
from ivalue.api.input_facts import shown_name
from ivalue.cli.inputs import INPUT_HELP, add_member_option, as_input
from ivalue.cli.progress import byte_progress

ERROR_STATUS = 2
EPILOG = """\
examples:
  ivalue diff base.pt tuned.pt --sort relative
  ivalue diff last.ckpt model.safetensors --select-a state_dict --rtol 0.01

exit status: 0 if the files agree, 1 if they differ, 2 on an error"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    tolerance = partial(add, type=float, default=0.0, metavar="X")
    add("a", metavar="A", help=INPUT_HELP)
    add("b", metavar="B", help="the input to compare it with")
    tolerance("--rtol", help="let floats differ by X times their value in B")
    tolerance("--atol", help="let floats differ by X")
    add("--tensors", action="store_true", help="compare only the tensors, by their dotted names")
    add("--select-a", metavar="NAME", help="compare only this part of A, such as state_dict")
    add("--select-b", metavar="NAME", help="compare only this part of B")
    add("--sort", choices=["relative"], help="list first the tensors that moved most")
    add("--depth", type=int, metavar="N", help="give totals by the first N parts of dotted names")
    add("--json", action="store_true", help="print the differences as JSON")
    add_member_option(parser)
    add("--member-a", metavar="NAME", help="like --member, for A alone")
    add("--member-b", metavar="NAME", help="like --member, for B alone")


def run(options: argparse.Namespace) -> int:
    def side(text: str, member: str | None, part: str | None) -> Side:
        return Side(as_input(text), shown_name(text), member or options.member, part)

    comparison = compare_files(
        side(options.a, options.member_a, options.select_a),
        side(options.b, options.member_b, options.select_b),
        only_tensors=options.tensors,
        progress=partial(byte_progress, "comparing"),
        rtol=options.rtol,
        atol=options.atol,
        sort=options.sort,
        depth=options.depth,
    )
    if options.json:
        import json

        print(json.dumps(comparison.as_dict(), indent=1))
    else:
        for line in comparison.lines(names_not_tensors=not options.tensors):
            print(line)
    return int(bool(comparison.differences))
