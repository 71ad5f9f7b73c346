"""The entry of a check."""

from typing import TYPE_CHECKING

from workbench.core.reports.check import Finished
from workbench.jobs.requests import CheckRequest
from workbench.workers.channel import Channel

if TYPE_CHECKING:
    from workbench.devices.device import Device


def run_check(request: CheckRequest, device: "Device", channel: Channel) -> Finished:
    from workbench.jobs.check import loop

    return loop.run(request, device, channel)
