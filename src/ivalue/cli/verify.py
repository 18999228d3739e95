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
    parser.epilog = (
        "Exits 0 for clean, 1 for damaged, 2 for wrong usage or a missing file, 3 for flagged "
        "(unknown names, model code or unexplained bytes), 4 for dangerous (a name that runs code "
        "or reaches files, processes or the network), and 5 for a file that could not be read."
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help=INPUT_HELP)
    add_member_option(parser)
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="WHAT",
        help="accept a name, a pattern like 'mylib.*', the stock layers ('torch.nn'), model "
        "'code' or 'extra' bytes; repeat it or use commas",
    )
    parser.add_argument(
        "--safe-mode",
        action="store_true",
        help="also say whether torch.load(weights_only=True) would accept the file",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON array")
    output.add_argument("--sarif", action="store_true", help="print SARIF 2.1.0")


def run(options: argparse.Namespace) -> int:
    verdicts = []
    for path in options.files:
        verdicts.append(_verdict(path, options))
        if not options.json and not options.sarif:
            print(verdicts[-1], flush=True)
    if options.json or options.sarif:
        import json

        from ivalue.api.verification.sarif import to_sarif

        report = to_sarif(verdicts) if options.sarif else [each.to_dict() for each in verdicts]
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
