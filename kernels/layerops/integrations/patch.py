"""`patch`: swaps a model's layers for our ops, in place, and puts them back."""

import types
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch.nn import Module

from layerops.dispatch import scope
from layerops.dispatch.call_site import OWN, CallSite, Hook
from layerops.dispatch.implementation import name_of
from layerops.dispatch.registry import OPS, use
from layerops.integrations.selection import LayerId, Pattern, Selection
from layerops.integrations.transformers.discovery import Discovery, Swap, find
from layerops.integrations.transformers.fused_block import fused_forward
from layerops.integrations.transformers.overrides import with_globals
from layerops.integrations.transformers.probes import probe_mode


class Patch(AbstractContextManager["Patch"]):
    """A patched model's record, and its undo. As a context manager, it undoes on the way out."""

    def __init__(
        self,
        model: Module,
        chosen: Mapping[Swap, scope.Choice],
        left: Mapping[str, str],
        hook: Hook | None = None,
    ) -> None:
        self.left = dict(left)  # Why each layer that looked like an op was not swapped.
        self.sites: dict[LayerId, CallSite] = {}
        logged: set[str] = set()
        parts: defaultdict[Module, dict[str, Any]] = defaultdict(dict)
        sites: defaultdict[Module, list[CallSite]] = defaultdict(list)
        for swap, choice in chosen.items():
            site = CallSite(swap.layer_id.layer, OPS[swap.layer_id.op], choice, hook, logged)
            self.sites[swap.layer_id] = site
            sites[swap.module].append(site)
            parts[swap.module][swap.match.replaces] = swap.match.build(site)
        self._forwards: dict[Module, Any] = {}
        self.fused: list[str] = []  # The blocks that decode with no call of their modules.
        try:
            for module, own in parts.items():
                self._replace(module, own.get("forward") or with_globals(type(module).forward, own))
            with probe_mode():
                for name, module in model.named_modules():
                    if forward := fused_forward(module, sites):
                        self._replace(module, forward)
                        self.fused.append(name)
        except BaseException:  # Nobody would hold the undo.
            self.undo()
            raise

    def _replace(self, module: Module, forward: Any) -> None:
        forward.is_layerops = True
        self._forwards[module] = vars(module)["forward"] = types.MethodType(forward, module)

    @property
    def calls(self) -> Counter[tuple[str, str, str]]:
        """How many calls were made, by (layer, op, implementation)."""
        return Counter(
            {
                (layer_id.layer, layer_id.op, implementation): count
                for layer_id, site in self.sites.items()
                for implementation, count in site.calls.items()
            }
        )

    def has_run(self, layer_id: LayerId) -> bool:
        """Whether what was chosen for this layer has been called."""
        site = self.sites.get(layer_id)
        if site is not None and callable(site.choice):
            return name_of(site.choice) in site.calls
        return site is not None and any(not name.startswith(OWN) for name in site.calls)

    def undo(self) -> None:
        for module, forward in self._forwards.items():
            if vars(module).get("forward") is forward:
                del vars(module)["forward"]
        self._forwards.clear()

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        ops = Counter(layer_id.op for layer_id in self.sites)
        swapped = ", ".join(f"{count} {op}" for op, count in ops.items()) or "nothing"
        return f"<patch: {swapped}; {len(self.left)} left>"


class Plan:
    """What a selection and some swaps mean for one model."""

    def __init__(
        self,
        model: Module,
        selection: str | Iterable[str] | None = None,
        swap: Mapping[str, scope.Choice] | None = None,
    ) -> None:
        self.found: Discovery = find(model)
        layer_ids = [each.layer_id for each in self.found.swaps]
        selected = Selection(selection, layer_ids)
        swaps = {text: Pattern.parse(text, layer_ids) for text in swap or {}}
        # For each thing that was asked for by name, the layers that it means.
        self.asked_for = {
            text: [layer_id for layer_id in layer_ids if pattern.matches(layer_id)]
            for text, pattern in (selected.asked_for | swaps).items()
        }
        self.chosen: dict[Swap, scope.Choice] = {}
        self.swap_names: dict[LayerId, str] = {}
        for each in self.found.swaps:
            if not selected.is_on(layer_id := each.layer_id):
                continue
            texts = [text for text, pattern in swaps.items() if pattern.takes_a_kernel(layer_id)]
            self.chosen[each] = None
            if swap and texts:
                text = max(reversed(texts), key=lambda text: swaps[text].rank)
                self.swap_names[layer_id], self.chosen[each] = text, swap[text]
                use(**{layer_id.op: swap[text]})  # It refuses what is no implementation.
        for text in swaps:
            if len(ops := {layer_id.op for layer_id in self.asked_for[text]}) > 1:
                covered, example = " and ".join(sorted(ops)), f"{min(ops)}@{swaps[text].where}"
                raise ValueError(
                    f"the swap {text!r} covers {covered}; name one: {example.strip('@')}"
                )
            self.asked_for[text] = [p for p, name in self.swap_names.items() if name == text]


def patch(
    model: Module,
    selection: str | Iterable[str] | None = None,
    *,
    swap: Mapping[str, scope.Choice] | None = None,
) -> Patch:
    """Run the model's layers on our ops. Its weights, `state_dict` and classes stay as they are.

    `selection` is as in ["none", "+RMSNorm", "-rms_norm@0-3"]; the default is all. `swap` gives an
    implementation's name or a callable for an op, or for an op in some layers.
    """
    plan = Plan(model, selection, swap)
    for text in swap or {}:
        if not plan.asked_for[text]:
            raise ValueError(f"the swap for {text} would never run: no selected layer computes it")
    return Patch(model, plan.chosen, plan.found.left)
