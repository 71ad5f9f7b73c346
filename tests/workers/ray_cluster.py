"""A real Ray cluster of two nodes, which stays on this machine's loopback interface."""

import contextlib
import socket
import tempfile
from pathlib import Path

import pytest

HOST = "127.0.0.1"
_NODE = {"node_ip_address": HOST, "num_cpus": 1, "dashboard_agent_listen_port": 0}
_OFFLINE = {
    # Without this, Ray swaps 127.0.0.1 for the address that a route to a public host leaves from.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # With usage reports off, a head node still reports that fact, if it has a URL.
    "RAY_USAGE_STATS_REPORT_URL": "",
}
_QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}


class Cluster:
    def __init__(self, nodes):
        self._nodes, self._others = nodes, []
        with socket.create_server((HOST, 0)) as free:
            port = free.getsockname()[1]
        self.client_address = f"ray://{HOST}:{port}"
        head = {"ray_client_server_port": port, "_system_config": _QUICK_TO_NOTICE}
        head |= {"include_dashboard": False, "no_monitor": True}
        self.head_id = nodes.add_node(**_NODE, **head).node_id
        self.address = nodes.address
        self.add_node()

    def add_node(self, **resources):
        self._others.append(self._nodes.add_node(**_NODE | resources))

    def kill(self):
        """The newest node, with no warning."""
        self._nodes.remove_node(self._others.pop(), allow_graceful=False)


@contextlib.contextmanager
def running_cluster():
    # A short path, since Ray puts sockets under it.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, value in (_OFFLINE | {"RAY_TMPDIR": folder, "HOME": folder}).items():
            patch.setenv(name, value)
        # A head node that finds no such file at home asks the clouds' metadata services instead.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported too early"
        nodes = pytest.importorskip("ray.cluster_utils").Cluster()
        try:
            yield Cluster(nodes)
        finally:
            ray.shutdown()
            nodes.shutdown()
