"""The first and the repeated result of each call, command and widget, at two sizes.

python benchmarks/interface_speed.py [NAME ...]

Each runs in a new process with warm disk caches, so "first" includes imports and a worker's start.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KERNEL = """
import torch
def mine(x, weight, eps, block=0):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
"""
SUBJECT = "'rms_norm', 'mine.py:mine'"
CALLS = {
    "import layerops": "import layerops",
    "import workbench": "import workbench",
    "an op": "import torch, layerops; x = torch.ones({rows}, 4096); "
    "layerops.rms_norm(x, x[0], 1e-6)",
    "patch": "import layerops, transformers as t; model = globals().get('model') or "
    "t.LlamaModel(t.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers={layers}))"
    "; layerops.patch(model).undo()",
    "check": f"workbench.check({SUBJECT}, cases='{{case}}').assert_passed()",
    "diff": f"workbench.diff({SUBJECT}, '{{case}}')",
    "bench": f"workbench.bench({SUBJECT}, cases='{{case}}').assert_passed()",
    "bench against": f"workbench.bench({SUBJECT}, cases='{{case}}', against='HEAD')",
    "tune": f"workbench.tune({SUBJECT}, dict(block=[1, 2]), cases='{{case}}').assert_passed()",
    "coverage": "workbench.coverage('rms_norm', only='numba', targets='cpu', cases='{case}')",
    "export_case": f"workbench.export_case({SUBJECT}, '{{case}}', str(time.time_ns()) + '.py')",
    "promote": f"workbench.promote({SUBJECT}, confirm=lambda diff: False)",
    "e2e": f"workbench.e2e('{MODEL}', enforce_eager=True, prompt='{{prompt}}').assert_passed()",
    "Lab": f"lab = workbench.Lab({SUBJECT}, shape='{{case}}'); lab.wait(); lab.close()",
    "ModelLab": f"workbench.ModelLab('{MODEL}', 'none +RMSNorm', prompt='{{prompt}}').wait()",
}
COMMANDS = {
    "workbench --help": ["--help"],
    "workbench doctor": ["doctor"],
    "workbench lab": ["lab", "--version"],
    "workbench check": ["check", "rms_norm", "mine.py:mine", "--case", "{case}"],
    "workbench bench": ["bench", "rms_norm", "mine.py:mine", "--case", "{case}"],
    "workbench coverage": ["coverage", "rms_norm", "--on=cpu", "--only=numba", "--case", "{case}"],
    "workbench e2e": ["e2e", MODEL, "--enforce-eager", "--prompt", "{prompt}"],
}
TWICE = """
import sys, time
for _ in range(2):
    start = time.perf_counter()
    exec("import workbench; " * ("workbench." in sys.argv[1]) + sys.argv[1])
    print(time.perf_counter() - start)
"""


def sized(text: str, scale: int) -> str:
    prompt = "The keeper wrote down the wind, the waves and each ship that passed the light. "
    case = f"bf16 rows={128 * scale} width=4096"
    return text.format(rows=128 * scale, layers=30 * scale, case=case, prompt=prompt * 3 * scale)


def run(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def seconds(name: str, scale: int) -> list[float]:
    if name in CALLS:
        printed = run(sys.executable, "-c", TWICE, sized(CALLS[name], scale))
        return [float(line) for line in printed.split()[-2:]]
    start = time.perf_counter()
    run(Path(sys.executable).with_name("workbench"), *(sized(w, scale) for w in COMMANDS[name]))
    return [time.perf_counter() - start]


def main() -> None:
    os.environ["WORKBENCH_TARGET"] = "cpu"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("mine.py").write_text(KERNEL)
        for words in ("init", "add .", "-c user.name=- -c user.email=- commit -m kernel"):
            run("git", *words.split())
        for name in sys.argv[1:] or [*CALLS, *COMMANDS]:
            has_size = "{" in str((CALLS | COMMANDS)[name])
            times = (seconds(name, scale) for scale in ((1, 10) if has_size else (1,)))
            shown = (", ".join(f"{each:.3g}" for each in pair) for pair in times)
            print(f"{name:<20}" + "".join(f"{each:<20}" for each in shown), flush=True)


if __name__ == "__main__":
    main()
