"""Times a kernel's settings side by side, in the worker."""

import time
from functools import partial

import torch

from layerops.dispatch.shipped import float_dtypes, hardware_name, sizes_of
from workbench.checking.subject import implementation, with_parameters
from workbench.devices.device import Device
from workbench.timing.job import Bench
from workbench.timing.request import SweepRequest
from workbench.timing.timers import side_by_side
from workbench.timing.tuning import Winner
from workbench.workers.channel import Channel


def run(request: SweepRequest, device: Device, channel: Channel) -> None:
    """Emits a winner for each case, until the time is up."""
    deadline = time.monotonic() + request.seconds
    bench = Bench.of(request.bench, device, channel)
    subject = bench.trial.subject
    function = subject.function
    if subject.snapshot.implementation:
        function = implementation(subject.problem, subject.snapshot.name, is_direct=True)
    for case in bench.cases:
        channel.begin("making the inputs", case)
        inputs = bench.inputs(case)
        judge, calls = bench.judge(case, inputs), {}
        for index, setting in enumerate(request.settings):
            channel.begin("running the candidate", case, is_candidate=True)
            variant = with_parameters(function, setting)
            if bench.try_candidate(variant, inputs, judge) == ("", ""):
                calls[str(index)] = bench.call(variant, bench.own_inputs(inputs, subject.writes))
        if not calls:
            continue
        with subject.running(), torch.no_grad():
            timings = side_by_side(calls, device, partial(channel.begin, "timing", case, True))
        best = min(timings.values(), key=lambda timing: timing.median)
        args, kwargs = subject.problem.arguments(inputs.values)
        given = (*args, *kwargs.values())
        channel.emit(
            Winner(
                case,
                dict(request.settings[int(best.name)]),
                best.median,
                max(timing.median for timing in timings.values()),
                hardware_name(device.place),
                float_dtypes(given),
                sizes_of(given),
            )
        )
        if time.monotonic() > deadline:
            return
