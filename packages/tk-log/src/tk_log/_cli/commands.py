"""The `tk-log` command. It imports no torch, so it starts at once."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from tk_log._base.files import local_path
from tk_log._cli.report import compare, show
from tk_log._common.extras import require
from tk_log._common.text import printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tk-log", description="Look at run folders, also live ones.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in [
        ("show", "print a run's config and each metric's last, least and greatest value"),
        ("compare", "print where the configs differ, and the first step and key at which rows do"),
        ("plot", "draw a panel for each metric and a line for each run"),
    ]:
        command = commands.add_parser(name, help=summary, description=summary)
        count: int | str = 1 if name == "show" else "+"
        command.add_argument("runs", nargs=count, metavar="RUN", help="a run folder")
    plot = commands.choices["plot"]
    plot.add_argument("-o", "--output", required=True, metavar="FILE", help="a .png, .svg or .pdf")
    plot.add_argument("-m", "--metric", action="append", metavar="KEY", help="draw only these")
    plot.add_argument("--log", action="store_true", help="use a logarithmic scale for the values")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        runs = [local_path(run) for run in arguments.runs]
        if arguments.command == "show":
            print(show(runs[0]), flush=True)
        elif arguments.command == "compare":
            print(compare(runs), flush=True)
        else:
            require("matplotlib", "plot", "plot")
            from tk_log._cli.plot import plot

            plot(runs, local_path(arguments.output), arguments.metric or (), arguments.log)
    except BrokenPipeError:  # Piped into `head`. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, ImportError) as error:
        print(f"tk-log: {printable(str(error))}", file=sys.stderr)
        return 2
    return 0
