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


def _add_command(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=purpose, description=purpose)
    add = parser.add_argument
    add("op", help="an op's name, or your own reference as file.py:function")
    add("candidate", nargs="?", default="production", help="file.py:function or an implementation")
    add("--target", help="cpu, cuda, rocm, meta, fake:cuda, fake:rocm, fake:hpu, fake:spyre")
    add("--example", metavar="FILE.py:FUNCTION", help="returns the arguments of your own reference")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="for one call (default: 60)")
    add("--json", action="store_true", help="print the report as JSON")
    if name != "promote":
        add("--dtype", dest="dtypes", action="append", metavar="DTYPE", help="may repeat")
        add(
            "--case",
            dest="cases",
            action="append",
            metavar="CASE",
            help="as 'bf16 rows=4'; may repeat",
        )
        add("--html", metavar="FILE", help="also save the report as one offline page")
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="workbench",
        description="Is a layer kernel right, and is it fast?",
        epilog="Exit status: 0 passed, 1 failed, 2 could not run.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    add = _add_command(commands, "check", "judge a kernel against the reference").add_argument
    add("--backward", action="store_true", help="judge its gradients too")
    add("--seed", type=int)
    add("--exhaustive", action="store_true", help="on a fake GPU, compile every variant")
    add("--keep-going", action="store_true", help="do not stop at the first failure")
    add = _add_command(commands, "bench", "time a kernel beside its peers").add_argument
    add("--peer", dest="peers", action="append", metavar="PEER", help="may repeat")
    add = _add_command(
        commands, "promote", "check a kernel and write it to production"
    ).add_argument
    add("--into", metavar="PACKAGE", help="one that has a layerops.kernels entry point")
    add(
        "--yes", dest="confirm", action="store_const", const=_agree, default=_ask, help="do not ask"
    )
    return parser


def _agree(diff: str) -> bool:
    print(f"\n{diff}")
    return True


def _ask(diff: str) -> bool:
    print(f"\n{diff}\nWrite these files? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _show_progress(report: Any) -> None:
    done = len(report.results if hasattr(report, "results") else report.cells)
    print(f"\r{done}/{report.planned}", end="", file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command, as_json = options.pop("command"), options.pop("json")
    page = options.pop("html", None)
    progress = _show_progress if sys.stderr.isatty() else None
    sys.path.insert(0, "")
    try:
        with contextlib.redirect_stdout(
            sys.stderr
        ):  # A candidate's prints must not spoil the JSON.
            report = getattr(workbench, command)(**options, on_result=progress)
        if page:
            workbench.save_html(page, report)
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
