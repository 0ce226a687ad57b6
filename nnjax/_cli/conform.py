"""`nnjax conform`."""

import argparse
import collections
import shutil
import sys
from pathlib import Path

from nnjax._base.checks import printable
from nnjax._conform import suite


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "conform",
        help="run AOSP's NNAPI test cases",
        description="Runs the NNAPI test cases of the Android Open Source Project (AOSP). A "
        ".mod.py spec is a Python program, and running it runs its code, so use only specs that "
        "you trust. The exit status is 0 only if at least one case passed and none failed.",
    )
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a .mod.py spec, a JSON file of cases, or a folder to search for both",
    )
    parser.add_argument(
        "-k",
        "--filter",
        action="append",
        default=[],
        metavar="TEXT",
        help="run only the cases whose name contains TEXT; may be repeated",
    )
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> int:
    files = suite.find(arguments.paths)
    counts, lacking = collections.Counter[str](), collections.Counter[str]()

    def summary() -> str:
        return ", ".join(f"{counts[word]} {word}" for word in ("passed", "failed", "skipped"))

    for number, path in enumerate(files, 1):
        for name, verdict in suite.judge_file(path, arguments.filter):
            counts[verdict.outcome] += 1
            if verdict.outcome == "skipped":
                lacking[verdict.reason] += 1
            if verdict.outcome == "failed":
                _show_progress("")
                print(f"FAILED {printable(name)}\n    {printable(verdict.reason)}", flush=True)
            _show_progress(f"[{number}/{len(files)}] {summary()}  {printable(path.name)}")
    _show_progress("")
    for operator, count in sorted(lacking.items()):
        print(f"SKIPPED {count} with {printable(operator)}, which nnjax lacks")
    print(summary())
    return 0 if counts["passed"] and not counts["failed"] else 1


def _show_progress(line: str) -> None:
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"\r\x1b[K{line[:width]}", end="", file=sys.stderr, flush=True)
