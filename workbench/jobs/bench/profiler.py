"""What one call runs, and the most memory that it holds."""

import itertools
from collections import Counter

import torch

from workbench.core.reports.bench import Step
from workbench.devices.device import Device
from workbench.jobs.bench.clock import Call

_CALL = "outside torch's ops"
_MOST_STEPS = 10


def profile(call: Call, device: Device) -> tuple[int, tuple[Step, ...]]:
    on_gpu = device.torch_device.type == "cuda"
    options = {"use_device": "cuda"} if on_gpu else {}
    recorder = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True, **options)  # type: ignore[arg-type]
    with recorder, torch.autograd.profiler.record_function(_CALL):
        call()
        device.synchronize()
    assert recorder.kineto_results
    allocations = sorted(
        (event.start_ns(), event.nbytes())  # type: ignore[attr-defined]
        for event in recorder.kineto_results.events()
        if event.name() == "[memory]" and (event.device_type().name != "CPU") == on_gpu
    )
    peak = max(itertools.accumulate(size for _, size in allocations), default=0)

    calls, microseconds = Counter[str](), Counter[str]()
    for event in recorder.function_events or ():
        if event.name != "[memory]" and (event.device_type.name != "CPU") == on_gpu:
            calls[event.name] += 1
            microseconds[event.name] += event.device_time if on_gpu else event.self_cpu_time_total
    longest = microseconds.most_common(_MOST_STEPS)
    return peak, tuple(Step(name, calls[name], spent / 1e6) for name, spent in longest)
