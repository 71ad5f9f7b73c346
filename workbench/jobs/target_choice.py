"""Turns what the user names into a target, and chooses one when they name none."""

from dataclasses import replace
from functools import cache

from workbench.core import targets
from workbench.core.declarations import FakeDevice
from workbench.core.errors import UsageError
from workbench.core.targets import Target
from workbench.jobs.entries import Job
from workbench.workers import pool
from workbench.workers.cluster import nodes


def _best_real_target(*_: object) -> str:
    from workbench.devices.factory import best_real_target

    return best_real_target()


@cache
def default_target() -> Target:
    return Target(pool.run(Job(_best_real_target, targets.CPU, None)))


def resolve(target: str | FakeDevice | Target | None, cluster: str | None = None) -> Target:
    """With `cluster`, the address of a Ray cluster, the target's jobs run on its nodes."""
    named = target if isinstance(target, Target) else targets.parse(target)
    if cluster is None:
        return named or default_target()
    if not isinstance(cluster, str):
        raise UsageError(f"cluster is a Ray cluster's address, or 'auto', not {cluster!r}")
    return replace(named or Target(nodes.best_target(cluster)), cluster=cluster)
