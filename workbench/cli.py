"""The `workbench` command. It imports no torch: the worker does."""

import argparse
import contextlib
import io
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import workbench
from workbench.api.launcher import open_lab
from workbench.core.errors import CouldNotRun, MissingExtra, UsageError
from workbench.workers.protocol import WorkerLost

_EXIT_STATUS = {"passed": 0, "failed": 1, "could_not_run": 2}
_OPTIONS: dict[str, dict[str, Any]] = {
    "op": {"help": "an op's name, or your own reference as file.py:function"},
    "candidate": {"nargs": "?", "default": "production", "help": "file.py:function, or a name"},
    "ops": {"nargs": "*", "help": "default: all"},
    "case": {"help": "as 'bf16 rows=4 width=1000'"},
    "path": {"help": "the script to write"},
    "--target": {"help": "cpu, cuda, rocm, meta, fake:cuda, fake:rocm, fake:hpu or fake:spyre"},
    "--cluster": {"metavar": "ADDRESS", "help": "run on a node of this Ray cluster"},
    "--world-size": {"type": int, "help": "ranks to start, for a collective"},
    "--example": {"metavar": "FILE.py:FUNCTION", "help": "returns your reference's arguments"},
    "--timeout": {"type": float, "default": 60, "help": "seconds for one call (default: 60)"},
    "--json": {"action": "store_true", "help": "print the report as JSON"},
    "--html": {"metavar": "FILE", "help": "also save the report as one offline page"},
    "--dtype": {"dest": "dtypes", "action": "append", "help": "as bf16; may repeat"},
    "--case": {"dest": "cases", "action": "append", "help": "as 'bf16 rows=4'; may repeat"},
    "--backward": {"action": "store_true", "help": "check its gradients too"},
    "--compile": {"action": "store_true", "help": "also compile, export and opcheck it"},
    "--seed": {"type": int, "help": "for the random inputs and sizes (default: 0)"},
    "--exhaustive": {"action": "store_true", "help": "on a fake GPU, compile every variant"},
    "--keep-going": {"action": "store_true", "help": "do not stop at the first failure"},
    "--peer": {"dest": "peers", "action": "append", "help": "to time it against; may repeat"},
    "--between-matmuls": {"action": "store_true", "help": "time each call after a matmul"},
    "--against": {"metavar": "REV", "help": "fail if slower than at this git revision"},
    "--into": {"metavar": "PACKAGE", "help": "one that has a layerops.kernels entry point"},
    "--yes": {"action": "store_true", "help": "write without asking"},
    "--on": {"dest": "targets", "action": "append", "help": "a target; may repeat"},
    "model": {"help": "a name on the Hugging Face Hub, or a folder"},
    "--custom-ops": {"nargs": "+", "action": "extend", "help": "as: none +RMSNorm -rms_norm@0-3"},
    "--swap": {"action": "append", "metavar": "OP=CANDIDATE", "help": "may repeat"},
    "--enforce-eager": {"action": "store_true", "help": "do not use torch.compile"},
    "--dtype/model": {"help": "default: the checkpoint's"},
    "--prompt": {"help": "the text to run the model on"},
    "--image": {"metavar": "FILE", "help": "for a vision-language model"},
    "--new-tokens": {"type": int, "default": 24, "help": "to generate (default: 24)"},
    "--trust-remote-code": {"action": "store_true", "help": "let the model's own code run"},
    "--only": {"action": "append", "help": "an implementation; may repeat"},
}
_SUBJECT = "op candidate --target --example --timeout --json"
_COMMANDS = {
    "check": (
        "check a kernel against the reference",
        f"{_SUBJECT} --cluster --world-size --html --dtype --case --backward "
        "--compile --seed --exhaustive --keep-going",
    ),
    "bench": (
        "time a kernel beside its peers; the op 'all' is every op with a tuned kernel",
        f"{_SUBJECT} --cluster --world-size --html --dtype --case --peer --against "
        "--between-matmuls",
    ),
    "e2e": (
        "swap a model's layers, and compare its output with the original's",
        "model --custom-ops --swap --enforce-eager --target --cluster --dtype/model --prompt "
        "--image --new-tokens --trust-remote-code --timeout --json --html",
    ),
    "promote": ("check a kernel, and write it to production", f"{_SUBJECT} --into --yes"),
    "coverage": ("check every implementation of every op", "ops --on --only --case --json"),
    "lab": ("copy the notebooks here, and open the first; other options go to JupyterLab", ""),
    "doctor": ("list targets, versions and threads, and how to fix what is missing", "--json"),
    "export-case": (
        "write one case as a script for ncu or compute-sanitizer",
        "op candidate case path --target --example",
    ),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="workbench",
        description="Is a layer kernel correct, and is it fast?",
        epilog="Exit status: 0 passed, 1 failed, 2 could not run.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (purpose, options) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        for option in options.split():
            command.add_argument(option.partition("/")[0], **_OPTIONS[option])
    return parser


def _confirm(diff: str, has_agreed: bool) -> bool:
    print(f"\n{diff}" + "\nWrite these files? [y/N] " * (not has_agreed), end="", flush=True)
    return has_agreed or sys.stdin.readline().strip().lower() in ("y", "yes")


def _show_progress(report: Any) -> None:
    done = len(report.results if hasattr(report, "results") else report.cells)
    print(f"\r{done}/{report.planned}", end="", file=sys.stderr, flush=True)


def _with_minus_ops_kept(argv: Sequence[str]) -> Iterator[str]:
    """argparse would take the -name of `--custom-ops all -name` for an option; a space hides it."""
    is_in_ops = False
    for word in argv:
        if word.startswith("--") or word == "-h":
            is_in_ops = word == "--custom-ops"
            yield word
        else:
            yield " " * is_in_ops + word


def _reports(command: str, options: dict[str, Any]) -> Iterator[Any]:
    function, calls = getattr(workbench, command), [options]
    progress = _show_progress if sys.stderr.isatty() and command not in ("e2e", "doctor") else None
    if progress:
        options["on_result"] = progress
    if command == "e2e":
        from workbench.api.e2e import parse_swaps

        options["swap"] = parse_swaps(options["swap"] or ())
    if command == "promote":
        has_agreed = options.pop("yes")
        options["confirm"] = lambda diff: _confirm(diff, has_agreed)
    if command == "bench" and options["op"] == "all":
        from workbench.api.coverage import backends, implementations

        on_cpu = {name for name, device in backends().items() if device == "cpu"}
        calls = [
            options | {"op": op} for op, names in implementations().items() if on_cpu & {*names}
        ]
    for call in calls:
        with contextlib.redirect_stdout(sys.stderr):  # A candidate's prints must not corrupt JSON.
            report = function(**call)
        if progress:
            print("\r\033[K", end="", file=sys.stderr)
        yield report


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Reports have "µs", which an ASCII locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    words = _with_minus_ops_kept(sys.argv[1:] if argv is None else argv)
    known, others = parser.parse_known_args([*words])
    if others and known.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options = vars(known)
    command, as_json, page = (options.pop(name, None) for name in ("command", "json", "html"))
    sys.path.insert(0, "")
    reports = []
    try:
        if command == "lab":
            open_lab(others)
        if command == "export-case":
            print(f"Wrote {workbench.export_case(**options)}")
            return 0
        for report in _reports(command, options):
            reports.append(report)
            if not as_json:
                print(report, flush=True)
        if page:
            workbench.save_html(page, *reports)
    except BrokenPipeError:  # As under `| head`. Python would flush into it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (Exception, CouldNotRun) as error:  # Python's own status, 1, would blame the kernel.
        if not isinstance(error, UsageError | CouldNotRun | MissingExtra | WorkerLost | OSError):
            traceback.print_exc()
        if as_json:
            print(json.dumps({"status": "could_not_run", "passed": False, "reason": str(error)}))
        print(f"workbench: {error}", file=sys.stderr)
        return _EXIT_STATUS["could_not_run"]
    if as_json:
        plain = [report.to_dict() for report in reports]
        print(json.dumps(plain if len(plain) > 1 else plain[0], indent=2))
    statuses = {_EXIT_STATUS[report.status] for report in reports}
    return 1 if 1 in statuses else max(statuses, default=_EXIT_STATUS["could_not_run"])
