"""Chooses the target when the user names none."""

from functools import cache

from workbench.devices import targets
from workbench.devices.declarations import FakeDevice
from workbench.devices.targets import Target
from workbench.workers import pool


@cache
def default_target() -> Target:
    return Target(pool.run(pool.Job("workbench.devices.opening:best_real_target", targets.CPU)))


def resolve(target: str | FakeDevice | None) -> Target:
    return targets.parse(target) or default_target()
