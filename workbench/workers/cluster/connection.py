"""Connects to the cluster that the user named. Nothing here can start one."""

import logging
import socket
import threading
from collections.abc import Hashable
from typing import Any
from urllib.parse import urlsplit

from workbench.core.errors import CouldNotRun, UsageError

AUTO = "auto"
_REACH_SECONDS = 3
_lock = threading.Lock()
_given: dict[Hashable, str] = {}  # The address that each connection was made by.


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if not (host and port and parts.scheme in ("", "ray")):
        raise UsageError(f"cluster is 'ray://host:port', 'host:port' or 'auto', not {address!r}")
    return host, port


def _require_listener(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    try:
        socket.create_connection(_host_and_port(address), _REACH_SECONDS).close()
    except OSError as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error}") from None


def connection_id(ray: Any) -> Hashable:
    context = ray.get_runtime_context()
    return context.namespace, context.get_job_id()


def require_connected(ray: Any) -> None:
    """Asking an unconnected Ray for anything would start a cluster."""
    if not ray.is_initialized():
        raise CouldNotRun("Ray was shut down while the job ran")


def _require_same(ray: Any, address: str) -> None:
    """A process has one connection, which may be the user's own."""
    head = ray.get_runtime_context().gcs_address
    if address not in (AUTO, head, _given.get(connection_id(ray))):
        raise UsageError(
            f"this process is connected to the Ray cluster at {head}; "
            f"use cluster='auto' for that one, or call ray.shutdown() to leave it for {address}"
        )


def connect(address: str) -> Any:
    """The `ray` module, connected."""
    if address != AUTO:
        _host_and_port(address)
    try:
        import ray
    except ImportError:
        raise UsageError("cluster= needs Ray: pip install 'kernel-workbench[ray]'") from None
    with _lock:
        if ray.is_initialized():
            _require_same(ray, address)
            return ray
        if address != AUTO:
            _require_listener(address)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray compares its own and Python's versions here.
            ray.shutdown()
            raise UsageError(f"cannot use the Ray cluster at {address}: {error}") from None
        _given[connection_id(ray)] = address
        return ray
