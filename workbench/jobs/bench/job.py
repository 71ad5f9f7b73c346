"""The entries of a benchmark."""

from typing import TYPE_CHECKING

from workbench.core.case import Case
from workbench.jobs.requests import BenchRequest
from workbench.workers.channel import Channel

if TYPE_CHECKING:
    from workbench.devices.device import Device


def run_bench(request: BenchRequest, device: "Device", channel: Channel) -> None:
    from workbench.jobs.bench import loop

    loop.run(request, device, channel)


def run_regression(request: BenchRequest, device: "Device", channel: Channel) -> None:
    from workbench.jobs.bench import regression

    regression.run(request, device, channel)


def time_first_call(request: BenchRequest, device: "Device", channel: Channel) -> float | None:
    from workbench.jobs.bench import loop

    return loop.first_call(request, device, channel)


def list_cases(request: BenchRequest, device: "Device", channel: Channel) -> list[Case]:
    from workbench.jobs.bench import loop

    return loop.Bench.of(request, device, channel).cases
