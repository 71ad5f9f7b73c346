"""Adds up what ran, over the checked runs of a patched model."""

from collections import Counter, defaultdict

from layerops.integrations.patch import Patch, Plan
from layerops.integrations.selection import LayerId


class CallCounts:
    def __init__(self) -> None:
        self.calls: defaultdict[LayerId, Counter[str]] = defaultdict(Counter)
        self._have_run: set[LayerId] = set()

    def add(self, patch: Patch) -> None:
        for place, site in patch.sites.items():
            self.calls[place] += site.calls
        self._have_run |= set(filter(patch.has_run, patch.sites))

    def never_ran(self, plan: Plan) -> dict[str, str]:
        """Why, for each thing asked for by name. If none was, then something at least must run."""
        everything = {"all": [swap.layer_id for swap in plan.chosen]} if plan.chosen else {}
        return {
            text: self._why_not(places)
            for text, places in (plan.asked_for or everything).items()
            if self._have_run.isdisjoint(places)
        }

    def _why_not(self, places: list[LayerId]) -> str:
        if not (calls := [self.calls[place] for place in places if place in self.calls]):
            return "no selected layer of this model computes it"
        names = dict.fromkeys(name for each in calls for name in each)
        return f"every call went to {', '.join(names)}" if names else "its layers were never called"
