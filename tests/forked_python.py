"""New processes that need not import torch, which takes most of a short script's time.

Each is a fork of a server that has imported torch and none of our code.
"""

import atexit
import json
import os
import runpy
import subprocess
import sys
from functools import cache
from multiprocessing.context import ForkServerContext, ForkServerProcess
from tempfile import NamedTemporaryFile
from types import ModuleType


class _Process(ForkServerProcess):
    def start(self):
        """With no `__main__` to import again. IPython may have put its own in pytest's place."""
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main


CONTEXT = ForkServerContext()
CONTEXT.Process = _Process
CONTEXT.set_forkserver_preload(["torch"])


@cache
def _default_path():
    """Without what pytest and the tests have added."""
    script = "import json, sys; print(json.dumps(sys.path))"
    return json.loads(subprocess.check_output([sys.executable, "-P", "-c", script]))


def _interpret(arguments, folder, environment, path, outputs):
    for descriptor, output in enumerate(outputs, 1):
        os.dup2(os.open(output, os.O_WRONLY), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    try:
        match arguments:
            case ["-c", script]:
                sys.path[:], sys.argv[:] = ["", *path], ["-c"]
                exec(script, {"__name__": "__main__"})
            case ["-m", module, *rest]:
                sys.path[:], sys.argv[:] = [folder, *path], [module, *rest]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case [file, *_]:
                sys.path[:], sys.argv[:] = (
                    [os.path.dirname(os.path.abspath(file)), *path],
                    arguments,
                )
                runpy.run_path(file, run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def python(*arguments, cwd=".", status=0):
    """What the command `python` prints, given `-c script`, `-m module ...` or `file ...`."""
    given = list(map(str, arguments)), os.path.abspath(cwd), dict(os.environ), _default_path()
    with NamedTemporaryFile("r") as out, NamedTemporaryFile("r") as errors:
        process = CONTEXT.Process(target=_interpret, args=(*given, (out.name, errors.name)))
        process.start()
        process.join(900)
        process.kill()
        printed = out.read()
        assert process.exitcode == status, printed + errors.read()
    return printed


def run_pytest(folder, *options, status=0):
    return python("-m", "pytest", "--disable-plugin-autoload", *options, cwd=folder, status=status)
