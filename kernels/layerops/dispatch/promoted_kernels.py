"""Promoted kernels: each runs for what its check covered, and a bad one costs only itself."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from layerops.dispatch import manifest_v1
from layerops.dispatch.documents import Document, digests_of, documents, load, require
from layerops.dispatch.guards import SCHEMA, Call, Guards, TensorType, describe
from layerops.dispatch.hardware import is_compatible
from layerops.dispatch.implementation import Args, UserKernel
from layerops.dispatch.traits import traits_of
from layerops.dispatch.tuning_tables import CACHE_SIZE, OUT_OF_MEMORY, float_dtypes, tuning_table
from layerops.logs import left_out_on_error, summary, warn_once

NOT_COVERED = "its check did not cover this call"


class PromotedKernel(UserKernel):
    """`names` are the op's parameters. Its source is imported for the first call that it takes."""

    def __init__(
        self, document: Document, names: Sequence[str], nested: Callable[[Args], str | None]
    ) -> None:
        self.document, self.manifest = document, (manifest := document.content)
        super().__init__(manifest["op"], None, nested)
        self.name, self.device = manifest["kernel"].partition(":")[2], manifest["device"]
        self.names = names
        self.siblings: Sequence[PromotedKernel] = ()
        self.guards: Guards | None = None
        self.chips: list[dict[str, Any]] = []
        if manifest["format"] > 1:
            require(manifest, {"covered": SCHEMA, "chips": [{"family": str, "name": str}]})
            self.guards = Guards(**{name: manifest["covered"][name] for name in SCHEMA})
            self.chips = manifest["chips"]
        elif self.device == "cuda":
            self.chips = manifest_v1.chips(manifest)
        self._is_disabled = False
        self._covers = lru_cache(CACHE_SIZE)(self._covers_and_loads)

    def __str__(self) -> str:
        return f"the promoted kernel {self.name} of {self.document.path}"

    def runs_on(self, device: torch.device) -> bool:
        return device.type == self.device and (
            device.type != "cuda" or any(is_compatible(chip, device) for chip in self.chips)
        )

    def _covers_and_loads(self, call: Call) -> bool:
        devices = {leaf.device for _, leaf in call if isinstance(leaf, TensorType)}
        if {device.type for device in devices} != {self.device}:
            return False
        if not all(map(self.runs_on, devices)):
            if not any(all(map(each.runs_on, devices)) for each in self.siblings):
                chips = " and ".join(chip["name"] for chip in self.chips)
                warn_once(f"{self} is left out: a check on {chips} does not cover this GPU")
            return False
        outer = (leaf for name, leaf in call if "[" not in name)
        if float_dtypes(outer) not in self.manifest["dtypes"]:
            return False
        if self.guards and not self.guards.includes(call):
            return False
        if self.function is None:
            if self.manifest["digest"] not in digests_of(source := self.document.source("kernel")):
                raise ValueError(f"{source.name} is not the source that was checked")
            self.tuning = tuning_table(self.op, self.name, self.manifest["digest"])
            self.function = load(self.document.package, self.manifest["kernel"])
        return True

    def takes(self, named: Iterable[tuple[str, Any]], args: Args, kwargs: dict[str, Any]) -> bool:
        """`named` has the arguments by the op's names, and the others as the kernel gets them."""
        if self._is_disabled:
            return False
        call = describe(named)
        try:
            if not self._covers(call):
                return False
            supports = traits_of(self.function).supports
            return supports is None or bool(supports(*args, **kwargs))
        except (Exception, SystemExit) as error:
            self.disable(error)
            return False

    def unsupported_reason(self, args: Args) -> str | None:
        return None if self.takes(zip(self.names, args), args, {}) else NOT_COVERED

    def disable(self, error: BaseException) -> None:
        if not isinstance(error, OUT_OF_MEMORY):
            self._is_disabled = True
            warn_once(f"{self} is left out ({summary(error)})")

    def run(self, args: Args) -> Any:
        return self.tuning.attempt(partial(self._call, args), args)

    def recover(self, error: Exception, args: Args, fallback: Callable[[], Any]) -> Any:
        """If the fallback raises too, the fault is the call's, and the kernel stays."""
        result = fallback()
        self.disable(error)
        return result


def load_promoted(op: str, make: Callable[[Document], PromotedKernel]) -> list[PromotedKernel]:
    kernels: list[PromotedKernel] = []
    for document in documents("kernel", op):
        with left_out_on_error(document.path):
            kernels.append(make(document))
            kernels[-1].siblings = kernels
    return kernels
