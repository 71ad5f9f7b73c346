"""Which Triton belongs here. torch's GPU builds each bring their own, under several names."""

import re
import shlex
import sys
from importlib.metadata import packages_distributions, requires, version

_PIP = [sys.executable, "-m", "pip"]


def installed() -> dict[str, str]:
    """The version of each distribution that provides `triton`. Two overwrite each other."""
    return {name: version(name) for name in sorted(packages_distributions().get("triton", ()))}


def fix() -> str:
    """The command that leaves one Triton: torch's own, or any if torch brings none."""
    if sys.platform != "linux":
        return "use Linux, or --cluster"
    wanted = (each.partition(";")[0].strip() for each in requires("torch") or ())
    own = next((each for each in wanted if re.match(r"(pytorch[-_])?triton", each)), None)
    command = shlex.join([*_PIP, "install", own or "triton>=3.6"])
    if present := installed():
        command = f"{shlex.join([*_PIP, 'uninstall', '--yes', *present])} && {command}"
    return f"{command}  # Add the index that torch came from." if own else command
