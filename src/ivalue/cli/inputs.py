"""What all commands take as an input."""

from __future__ import annotations

import argparse
import sys

from ivalue.storage.source import Readable

INPUT_HELP = "a file, folder, archive or URL, or - for standard input"


def add_member_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--member", metavar="NAME", help="read only this part of a folder or archive"
    )


def as_input(text: str) -> Readable:
    return sys.stdin.buffer if text == "-" else text
