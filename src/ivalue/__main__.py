"""Run the command line as `python -m ivalue`."""

from ivalue.cli import main

raise SystemExit(main())
