"""`ivalue verify`: a gate for files that are about to be passed on."""

from __future__ import annotations

import argparse

from ivalue.api.input_facts import shown_name, size_on_disk
from ivalue.api.verification.verdict import GRAVEST_FIRST, Verdict
from ivalue.api.verifying import verify
from ivalue.cli.inputs import INPUT_HELP, add_member_option, as_input
from ivalue.cli.progress import byte_progress
from ivalue.errors import MissingFileError
from ivalue.formats.audit.findings import Finding
from ivalue.storage.threads import core_count

EPILOG = """\
examples:
  ivalue verify uploads/
  ivalue verify model.pt --allow torch.nn --allow 'mylib.*'

exit status:
  0  clean
  1  damaged
  2  wrong usage, or a missing file
  3  flagged: an unknown class or function, model code, or data that nothing uses
  4  dangerous: a name that runs code or reaches files, processes or the network
  5  unreadable: the file may be sound, but could not be looked into"""

_MOST_PROCESSES = 8
_EXIT_CODES = {
    "clean": 0,
    "damaged": 1,
    "missing": 2,
    "flagged": 3,
    "dangerous": 4,
    "unreadable": 5,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=INPUT_HELP)
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="WHAT",
        help="accept a class or function, by name or pattern; 'torch.nn' accepts the stock layers, "
        "'code' model code, and 'extra' data that nothing uses; repeat it or use commas",
    )
    parser.add_argument(
        "--safe-mode",
        action="store_true",
        help="also say whether torch.load(weights_only=True) would accept the file",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the verdicts as a JSON array")
    output.add_argument("--sarif", action="store_true", help="print SARIF 2.1.0, for code scanning")
    add_member_option(parser)


def run(options: argparse.Namespace) -> int:
    verdicts = []
    for path in options.files:
        verdicts.append(_verdict(path, options))
        if not options.json and not options.sarif:
            print(verdicts[-1], flush=True)
    if options.json or options.sarif:
        import json

        from ivalue.api.verification.sarif import to_sarif

        report = to_sarif(verdicts) if options.sarif else [each.as_dict() for each in verdicts]
        print(json.dumps(report, indent=2))
    return _EXIT_CODES[min((verdict.status for verdict in verdicts), key=GRAVEST_FIRST.index)]


def _verdict(path: str, options: argparse.Namespace) -> Verdict:
    name = shown_name(path)
    try:
        with byte_progress(name, size_on_disk(path)) as progress:
            return verify(
                as_input(path),
                allow=options.allow,
                member=options.member,
                safe_mode=options.safe_mode,
                processes=min(core_count(), _MOST_PROCESSES),
                progress=progress,
            )
    except MissingFileError as error:
        return Verdict(name, "missing", [Finding("unread", name, str(error.args[-1]))])
