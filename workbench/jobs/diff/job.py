"""The entry of a diff."""

from typing import TYPE_CHECKING

from workbench.core.reports.diff import Diff
from workbench.jobs.requests import DiffRequest
from workbench.workers.channel import Channel

if TYPE_CHECKING:
    from workbench.devices.device import Device


def run_diff(request: DiffRequest, device: "Device", channel: Channel) -> Diff:
    from workbench.jobs.diff import tiles

    return tiles.run(request, device, channel)
