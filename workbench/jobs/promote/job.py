"""The entry of the job that gathers what a manifest must know."""

from typing import TYPE_CHECKING, Any

from workbench.jobs.requests import CheckRequest
from workbench.workers.channel import Channel

if TYPE_CHECKING:
    from workbench.devices.device import Device


def gather_facts(request: CheckRequest, device: "Device", channel: Channel) -> dict[str, Any]:
    from workbench.jobs.promote import facts

    return facts.gather(request, device, channel)
