"""The entry of a whole-model comparison."""

from typing import TYPE_CHECKING

from workbench.jobs.e2e.result import ModelResult
from workbench.jobs.requests import ModelRequest
from workbench.workers.channel import Channel

if TYPE_CHECKING:
    from workbench.devices.device import Device


def run_comparison(request: ModelRequest, device: "Device", channel: Channel) -> ModelResult:
    from workbench.jobs.e2e import comparison

    return comparison.run(request, device, channel)
