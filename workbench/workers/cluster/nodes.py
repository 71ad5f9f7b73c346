"""Which nodes can run a target, and what a job there reserves to have its device to itself."""

from dataclasses import dataclass
from typing import Any

from workbench.core.errors import UsageError
from workbench.core.targets import Target
from workbench.workers.cluster.connection import connect

_GPU_FAMILIES = {"AMD": "rocm", "INTEL": "xpu"}  # By Ray's name for the model; others are cuda.
_MODEL = "accelerator_type:"


@dataclass(frozen=True)
class Seat:
    """Room for one job at a time on a node."""

    node_id: str
    label: str
    needs: tuple[tuple[str, float], ...]  # Ray's resources.
    index: int = 0


def _alive(cluster: str) -> list[dict[str, Any]]:
    return [node for node in connect(cluster).nodes() if node["Alive"]]


def _gpu_family(resources: dict[str, float]) -> str | None:
    if not resources.get("GPU"):
        return None
    model = next((name for name in resources if name.startswith(_MODEL)), "").upper()
    return next((family for word, family in _GPU_FAMILIES.items() if word in model), "cuda")


def best_target(cluster: str) -> str:
    families = (_gpu_family(node["Resources"]) for node in _alive(cluster))
    return next(filter(None, families), "cpu")


def _seats_on(node: dict[str, Any], target: Target, devices: int) -> list[Seat]:
    resources, node_id = node["Resources"], node["NodeID"]
    label = f"node {node_id[:8]} ({node['NodeManagerHostname']})"
    if not (cores := resources.get("CPU")):  # As a head node that is to run no work has.
        return []
    if target.is_fake or target.name == "cpu":
        return [Seat(node_id, label, (("CPU", cores),))]
    name = "GPU" if _gpu_family(resources) == target.name else target.name.upper()
    # The core keeps a CPU timing, which takes them all, off the node meanwhile.
    needs = (("CPU", 1.0), (name, float(devices)))
    count = min(resources.get(name, 0) // devices, cores)
    return [Seat(node_id, label, needs, index) for index in range(int(count))]


def seats(target: Target, devices: int = 1) -> list[Seat]:
    assert target.cluster
    if not target.is_fake and ":" in target.name:
        raise UsageError(f"on a cluster Ray picks the device, so use the target {target.family!r}")
    nodes = _alive(target.cluster)
    if found := [seat for node in nodes for seat in _seats_on(node, target, devices)]:
        return sorted(found, key=lambda seat: seat.index)
    offered = {_gpu_family(node["Resources"]) or "cpu" for node in nodes}
    wanted = f"a {target.name} device" if devices == 1 else f"{devices} {target.name} devices"
    raise UsageError(
        f"no node of the cluster at {target.cluster} has {wanted}; "
        f"its nodes have {', '.join(sorted(offered))}"
    )
