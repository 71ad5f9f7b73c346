"""The entries of a collective's check and benchmark."""

from typing import TYPE_CHECKING

from workbench.core.reports.check import Finished
from workbench.jobs.requests import BenchRequest, CheckRequest
from workbench.workers.channel import Channel

if TYPE_CHECKING:
    from workbench.devices.device import Device


def run_collective_check(request: CheckRequest, device: "Device", channel: Channel) -> Finished:
    from workbench.jobs.collectives import check_loop

    return check_loop.run(request, device, channel)


def run_collective_bench(request: BenchRequest, device: "Device", channel: Channel) -> None:
    from workbench.jobs.collectives import bench_loop

    bench_loop.run(request, device, channel)
