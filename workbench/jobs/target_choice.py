"""Turns what the user names into a target, and chooses one when they name none."""

from dataclasses import replace
from functools import cache

from workbench.devices import targets
from workbench.devices.declarations import FakeDevice
from workbench.devices.targets import Target
from workbench.errors import UsageError
from workbench.workers import pool
from workbench.workers.cluster import nodes


@cache
def default_target() -> Target:
    return Target(pool.run(pool.Job("workbench.devices.opening:best_real_target", targets.CPU)))


def resolve(target: str | FakeDevice | Target | None, cluster: str | None = None) -> Target:
    """With `cluster`, the address of a Ray cluster, the target's jobs run on its nodes."""
    named = target if isinstance(target, Target) else targets.parse(target)
    if cluster is None:
        return named or default_target()
    if not isinstance(cluster, str):
        raise UsageError(f"cluster is a Ray cluster's address, or 'auto', not {cluster!r}")
    return replace(named or Target(nodes.best_target(cluster)), cluster=cluster)
