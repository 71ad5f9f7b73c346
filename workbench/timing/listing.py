"""The cases that a timing would run, which only a worker can work out."""

from workbench.cases.recipe import Case
from workbench.devices.device import Device
from workbench.timing.job import Bench
from workbench.timing.request import BenchRequest
from workbench.workers.channel import Channel


def cases(request: BenchRequest, device: Device, channel: Channel) -> list[Case]:
    return Bench.of(request, device, channel).cases
