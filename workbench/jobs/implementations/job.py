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


def list_backends(request: None, device: "Device", channel: Channel) -> dict[str, str]:
    """The type of device that each kernel backend runs on."""
    from layerops.dispatch.backends import BACKENDS

    return {name: kind for name, (kind, _) in BACKENDS.items()}


def copy_source(request: tuple[str, str], device: "Device", channel: Channel) -> str:
    """The request is an op's name and an implementation's."""
    from workbench.jobs.implementations import sources

    return sources.source_of(request)
