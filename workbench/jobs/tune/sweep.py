"""Times a kernel's settings side by side, in the worker."""

import contextlib
import time

from layerops.dispatch.hardware import hardware_name
from layerops.dispatch.tuning_tables import float_dtypes, sizes_of
from workbench.core.case import Case
from workbench.core.reports.bench import has_a_clear_best
from workbench.core.reports.shipping import Winner
from workbench.devices.device import Device
from workbench.jobs.bench.loop import NOT_TIMED, Bench
from workbench.jobs.requests import SweepRequest
from workbench.workers.channel import Channel


def run(request: SweepRequest, device: Device, channel: Channel) -> None:
    """Emits a winner for each case, until the time is up."""
    deadline = time.monotonic() + request.seconds
    bench = Bench(request.bench, device, channel)
    for case in bench.cases:
        with contextlib.suppress(*NOT_TIMED):
            if winner := _winner(request, bench, case):
                channel.emit(winner)
                if time.monotonic() > deadline:
                    return


def _winner(request: SweepRequest, bench: Bench, case: Case) -> Winner | None:
    staged, runner = bench.staged(case), bench.kernel.runner
    with bench.staging(staged, [runner]):
        homes = {
            str(index): runner
            for index, setting in enumerate(request.settings)
            if bench.try_candidate(staged, str(index), setting) == ("", "")
        }
        if not homes:
            return None
        timings = bench.side_by_side(case, homes).values()
    best = min(timings, key=lambda timing: timing.median)
    args, kwargs = bench.kernel.problem.arguments(staged.inputs.values)
    given = (*args, *kwargs.values())
    return Winner(
        case,
        dict(request.settings[int(best.name)]),
        best.median,
        max(timing.median for timing in timings),
        hardware_name(bench.device.torch_device),
        float_dtypes(given),
        sizes_of(given),
        is_noisy=not has_a_clear_best(timings),
    )
