"""The entries of the jobs that list and copy implementations."""

from typing import TYPE_CHECKING

from workbench.workers.channel import Channel

if TYPE_CHECKING:
    from workbench.devices.device import Device


def list_implementations(
    request: tuple[str, ...] | None, device: "Device", channel: Channel
) -> dict[str, tuple[str, ...]]:
    from workbench.jobs.implementations import sources

    return sources.implementations_of(request)


def copy_source(request: tuple[str, str], device: "Device", channel: Channel) -> str:
    """The request is an op's name and an implementation's."""
    from workbench.jobs.implementations import sources

    return sources.source_of(request)
