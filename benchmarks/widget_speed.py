"""The Lab in Chromium: first paint, edit to verdict, traffic and memory."""

import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil

from browser import Notebook, opened, write_notebook

KERNEL = """%%kernel rms_norm
import torch
def mine_NUMBER(x, weight, eps):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, True) + eps) * weight).to(x.dtype)
"""
BARE = """import statistics, timeit
call = lambda: workbench.check("rms_norm", mine_0)
print(statistics.median(timeit.repeat(call, number=1, repeat=9)))"""
STOCK = """import numpy, ipywidgets, plotly.graph_objects as go
figures = [go.FigureWidget(go.Heatmap(z=numpy.random.rand(19, 576))) for _ in range(3)]
ipywidgets.VBox(figures)"""
# Timed inside the page: from the key press until `done` holds.
STOPWATCH = """done => { window.elapsed = new Promise(resolve => {
    const holds = eval(done);
    document.addEventListener("keydown", function begin(event) {
        if (event.key !== "Enter") return;
        document.removeEventListener("keydown", begin, true);
        const start = performance.now();
        const look = () => holds() ? resolve(performance.now() - start) : setTimeout(look, 10);
        look();
    }, true);
})}"""


def stopwatch(notebook: Notebook, index: int, done: str, source: str | None = None) -> float:
    notebook.page.evaluate(STOPWATCH, f"() => {done}")
    notebook.start(notebook.code_cells[index], source)
    return notebook.page.evaluate("window.elapsed") / 1000


def megabytes(*processes: psutil.Process) -> float:
    """Proportional: a library that two of them map counts once."""
    total = 0
    for process in processes:
        try:
            total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total / 2**20


def lab_speed(folder: Path) -> None:
    first = ("import workbench", KERNEL.replace("NUMBER", "0"), BARE)
    write_notebook(folder / "a.ipynb", *first, 'lab = workbench.Lab("rms_norm"); lab', "", STOCK)
    with opened(folder / "a.ipynb") as notebook:
        page, cells, lab = notebook.page, notebook.code_cells, notebook.lab()
        for cell in cells[:3]:
            notebook.run(cell)
        bare = float(cells[2].locator(".jp-OutputArea-output").text_content() or "")
        in_a_cell = statistics.median(
            stopwatch(
                notebook,
                4,
                f"document.querySelector('.jp-Notebook').textContent.includes('True {n}')",
                source,
            )
            for n in range(7)
            for source in [f'print(workbench.check("rms_norm", mine_0).passed, {n})']
        )
        plots = "[...document.querySelectorAll('.hm')].filter(e => e.getClientRects()[0]).length"
        print(f"Lab, to its first heatmap: {stopwatch(notebook, 3, f'{plots} >= 1'):.2f} s")
        print(f"  {notebook.received / 1e6:.2f} MB received so far")
        lab.rests()

        [kernel] = notebook.server.children()
        devtools = page.context.new_cdp_session(page)
        times = []
        for edit in range(1, 111):
            source = KERNEL.replace("NUMBER", "0") + f"# {edit}"
            verdict = "document.querySelector('.workbench-verdict').textContent"
            page.evaluate("window.wasStale = false")
            done = f"(wasStale ||= !{verdict}.includes('PASSED')) && {verdict}.includes('PASSED')"
            times.append(stopwatch(notebook, 1, done, source))
            page.wait_for_function(f"{plots} >= 1")
            page.wait_for_timeout(300)
            if edit <= 10 or edit in (10, 60, 110):
                lab.rests()
            if edit in (10, 60, 110):
                devtools.send("HeapProfiler.collectGarbage")
                heap = devtools.send("Runtime.getHeapUsage")["usedSize"] / 2**20
                nodes = devtools.send("Memory.getDOMCounters")["nodes"]
                print(
                    f"{edit} edits: page {heap:.0f} MB, {nodes} nodes; "
                    f"kernel {megabytes(kernel):.0f} MB"
                )
        print(f"bare check: {bare:.3f} s; run in a cell, to the screen: {in_a_cell:.3f} s")
        for when, some in (("at rest", times[:10]), ("while it is timing", times[10:])):
            spent = statistics.median(some)
            print(f"edit to verdict, {when}: {spent:.3f} s; {spent / bare:.2f}x")

        before = notebook.received
        big = "workbench.Lab('rms_norm', dtype='bf16', shape='rows=8192 width=8192')"
        stopwatch(notebook, 4, f"{plots} >= 2", big)
        print(f"an 8192 x 8192 diff: {(notebook.received - before) / 1e6:.2f} MB")
    with opened(folder / "a.ipynb") as notebook:
        print(f"three FigureWidgets: {stopwatch(notebook, 5, f'{plots} >= 3'):.2f} s")


def tutorial_memory(folder: Path) -> None:
    """On one CPU and with empty caches, as on Binder."""
    path = Path(shutil.copy(Path(__file__).parents[1] / "notebooks" / "rmsnorm.ipynb", folder))
    caches = {
        f"{name}_CACHE_DIR": str(folder / name) for name in ("TRITON", "TORCHINDUCTOR", "NUMBA")
    }
    with opened(path, MEM_LIMIT=str(2 * 2**30), OMP_NUM_THREADS="1", **caches) as notebook:
        for process in (notebook.server, *notebook.server.children(recursive=True)):
            process.cpu_affinity([0])
        peak, stop, start = [0.0], threading.Event(), time.monotonic()

        def watch() -> None:
            while not stop.wait(0.1):
                peak.append(megabytes(notebook.server, *notebook.server.children(recursive=True)))

        threading.Thread(target=watch, daemon=True).start()
        for cell in notebook.code_cells:
            notebook.run(cell)
        stop.set()
        print(f"the tutorial: {max(peak):.0f} MB at its peak, {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    for measure in (lab_speed, tutorial_memory):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
