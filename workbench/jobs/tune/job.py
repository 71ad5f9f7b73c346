"""The entry of a sweep."""

from typing import TYPE_CHECKING

from workbench.jobs.requests import SweepRequest
from workbench.workers.channel import Channel

if TYPE_CHECKING:
    from workbench.devices.device import Device


def run_sweep(request: SweepRequest, device: "Device", channel: Channel) -> None:
    from workbench.jobs.tune import sweep

    sweep.run(request, device, channel)
