"""The `workbench` command. It imports no torch: the worker does."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

import workbench
from workbench.errors import UsageError

_EXIT_STATUS = {"passed": 0, "failed": 1, "could_not_run": 2}


def _add_subject(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", help="an op's name, or your own reference as file.py:function")
    add("candidate", nargs="?", default="production", help="file.py:function or an implementation")
    add("--target", help="cpu, cuda, rocm, meta, fake:cuda, fake:rocm, fake:hpu, fake:spyre")
    add("--example", metavar="FILE.py:FUNCTION", help="returns the arguments of your own reference")
    add(
        "--dtype", dest="dtypes", action="append", metavar="DTYPE", help="only this one; may repeat"
    )
    add(
        "--case", dest="cases", action="append", metavar="CASE", help="as 'bf16 rows=4'; may repeat"
    )
    add("--timeout", type=float, default=60, metavar="SECONDS", help="for one call (default: 60)")
    add("--json", action="store_true", help="print the report as JSON")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="workbench",
        description="Is a layer kernel right, and is it fast?",
        epilog="Exit status: 0 passed, 1 failed, 2 could not run.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="judge a kernel against the reference")
    _add_subject(check)
    check.add_argument("--backward", action="store_true", help="judge its gradients too")
    check.add_argument("--seed", type=int)
    check.add_argument(
        "--exhaustive", action="store_true", help="on a fake GPU, compile every variant"
    )
    check.add_argument("--keep-going", action="store_true", help="do not stop at the first failure")
    bench = commands.add_parser("bench", help="time a kernel beside its peers")
    _add_subject(bench)
    bench.add_argument("--peer", dest="peers", action="append", metavar="PEER", help="may repeat")
    return parser


def _show_progress(report: Any) -> None:
    done = len(report.results if hasattr(report, "results") else report.cells)
    print(f"\r{done}/{report.planned}", end="", file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command, as_json = options.pop("command"), options.pop("json")
    progress = _show_progress if sys.stderr.isatty() else None
    sys.path.insert(0, "")
    try:
        with contextlib.redirect_stdout(
            sys.stderr
        ):  # A candidate's prints must not spoil the JSON.
            report = getattr(workbench, command)(**options, on_result=progress)
    except UsageError as error:
        if as_json:
            print(json.dumps({"status": "could_not_run", "passed": False, "reason": str(error)}))
        print(f"workbench: {error}", file=sys.stderr)
        return _EXIT_STATUS["could_not_run"]
    except KeyboardInterrupt:
        return 130
    finally:
        if progress:
            print("\r\033[K", end="", file=sys.stderr)
    print(report.to_json() if as_json else report)
    return _EXIT_STATUS[report.status]
