"""Goes through a model's layers, and says which can be swapped and why the others cannot."""

from dataclasses import dataclass, field

from torch.nn import Module

from layerops.integrations.selection import LayerId
from layerops.integrations.transformers import attention, layers, rotary
from layerops.integrations.transformers.probes import Match, NotPatchable, probe_mode


@dataclass(frozen=True, eq=False)
class Swap:
    layer_id: LayerId
    module: Module
    match: Match


@dataclass
class Discovery:
    swaps: list[Swap] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)


_FINDERS = (
    layers.linear,
    layers.norm,
    layers.gated_mlp,
    layers.activation,
    rotary.find,
    attention.find,
)


def find(model: Module) -> Discovery:
    if not isinstance(model, Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    found, inside_gates = Discovery(), set[Module]()
    with probe_mode():
        for name, module in model.named_modules():
            forward = vars(module).get("forward")
            if hasattr(forward, "is_layerops"):
                raise ValueError("the model is already patched; call that patch's undo() first")
            for finder in _FINDERS if module not in inside_gates else ():
                try:
                    if not (match := finder(module)):
                        continue
                    if forward:
                        raise NotPatchable("something else has replaced its forward")
                except NotPatchable as reason:
                    found.left[name] = "; ".join(filter(None, (found.left.get(name), str(reason))))
                    continue
                found.swaps.append(
                    Swap(LayerId(name, match.op, type(module).__name__), module, match)
                )
                if finder is layers.gated_mlp:
                    inside_gates.add(module.get_submodule(layers.activation_name(module)))
    return found
