"""Which ops are on, and in which layers: vLLM's `custom_ops` grammar, with layers added."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from layerops.dispatch.registry import OPS, unknown

_BASES = ("all", "none")
_GELU_GATES = ("gelu_and_mul", "gelu_tanh_and_mul")  # In vLLM they are one switch.
_OPS_BY_NAME = {name: (name,) for name in OPS} | {
    "gelu_and_mul": _GELU_GATES,
    "RMSNorm": ("rms_norm",),
    "GemmaRMSNorm": ("gemma_rms_norm",),
    "LayerNorm": ("layer_norm",),
    "SiluAndMul": ("silu_and_mul",),
    "GeluAndMul": _GELU_GATES,
    "NewGELU": ("gelu_new",),
    "FastGELU": ("gelu_fast",),
    "QuickGELU": ("quick_gelu",),
    "RotaryEmbedding": ("rotary_embedding",),
    "Linear": ("linear",),
    "Attention": ("attention",),
}


@dataclass(frozen=True)
class LayerId:
    """An op that a layer computes."""

    layer: str
    op: str
    kind: str  # The layer's class.

    @property
    def key(self) -> tuple[str, str]:
        return self.layer, self.op


@dataclass(frozen=True)
class Pattern:
    """`name`, `name@where` or `@where`. A word alone may be a `where` too."""

    name: str
    where: str

    @classmethod
    def parse(cls, text: str, layer_ids: list[LayerId]) -> "Pattern":
        name, at, where = text.partition("@")
        known = [*_OPS_BY_NAME, *(layer_id.kind for layer_id in layer_ids)]
        parts = {part for each in layer_ids for part in each.layer.split(".")}
        is_layer = name not in known and name in parts
        if not at and (is_layer or "." in name or name[:1].isdigit()):
            name, where = "", name
        if not (where if at else name or where):
            raise ValueError(f"{text!r} lacks a name: write as in rms_norm, or rms_norm@layers.3")
        if name and name not in known:
            raise unknown("op", name, known, cutoff=0.5)
        if where and not any(cls("", where).matches(layer_id) for layer_id in layer_ids):
            raise unknown("layer", where, (each.layer for each in layer_ids), cutoff=0.5)
        return cls(name, where)

    @property
    def subject(self) -> tuple[tuple[str, ...], str]:
        """Equal for an op's name and its class's."""
        return _OPS_BY_NAME.get(self.name, (self.name,)), self.where

    @property
    def rank(self) -> int:
        """The narrower of two patterns wins."""
        return 2 * bool(self.where) + bool(self.name)

    def takes_a_kernel(self, layer_id: LayerId) -> bool:
        """A switch may cover two ops, but a kernel for one is wrong for the other."""
        return self.matches(layer_id) and (self.name not in OPS or self.name == layer_id.op)

    def matches(self, layer_id: LayerId) -> bool:
        ops = _OPS_BY_NAME.get(self.name)
        if self.name and not (layer_id.op in ops if ops else layer_id.kind == self.name):
            return False
        if span := re.fullmatch(r"(\d+)(?:-(\d+))?", self.where):
            number = next((int(part) for part in layer_id.layer.split(".") if part.isdigit()), -1)
            return int(span[1]) <= number <= int(span[2] or span[1])
        return fnmatchcase(f".{layer_id.layer}.", f"*.{self.where}.*") if self.where else True


class Selection:
    def __init__(self, entries: str | Iterable[str] | None, layer_ids: list[LayerId]) -> None:
        text = entries if isinstance(entries, str) else " ".join(entries or ())
        words = dict.fromkeys(text.replace(",", " ").split())
        if all(base in words for base in _BASES):
            raise ValueError("a selection starts from 'all' or from 'none', not from both")
        self._is_on_by_default = "none" not in words
        self._signs: dict[Pattern, bool] = {}
        self.asked_for: dict[str, Pattern] = {}
        for word in (word for word in words if word not in _BASES):
            if word[0] not in "+-":
                raise ValueError(f"{word!r} is not 'all' or 'none'; write +{word} or -{word}")
            pattern, is_on = Pattern.parse(word[1:], layer_ids), word[0] == "+"
            for other, sign in self._signs.items():
                if other.subject == pattern.subject and sign != is_on:
                    raise ValueError(f"{word[1:]} is turned both on and off")
            self._signs[pattern] = is_on
            if is_on:
                self.asked_for[word] = pattern

    def is_on(self, layer_id: LayerId) -> bool:
        """Between patterns that are as narrow, off wins."""
        votes = [(p.rank, not is_on) for p, is_on in self._signs.items() if p.matches(layer_id)]
        return not max(votes)[1] if votes else self._is_on_by_default
