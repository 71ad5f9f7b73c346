"""Works out what a manifest of format 1 does not record: its chip, and the calls it covers."""

from pathlib import Path
from typing import Any

import torch

from layerops.dispatch.documents import Document
from layerops.dispatch.guards import Guards, TensorType, describe
from layerops.dispatch.parameters import Parameters

# The fake GPUs that format 1 knew.
_CHIPS: dict[str, dict[str, Any]] = {
    "fake:cuda:sm_80": {"name": "sm_80", "capability": [8, 0], "shared_bytes": 163 * 1024},
    "fake:cuda:sm_90": {"name": "sm_90", "capability": [9, 0], "shared_bytes": 227 * 1024},
    "fake:rocm:gfx942": {"name": "gfx942"},
}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # That those checks tried.


def chips(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """Of a real GPU it has only the product's name."""
    target = manifest["checked_on"]
    chip = _CHIPS.get(target) or {"name": manifest["hardware"].partition(", on ")[0]}
    return [{"family": target.removeprefix("fake:").partition(":")[0], **chip}]


def _example(document: Document) -> Path | None:
    name, folder = f"{document.content['op']}.example", document.path.parent
    project = [each for each in folder.parents if (each / "pyproject.toml").exists()][:1]
    paths = (folder / name, *(each / "tests" / "promoted" / name for each in project))
    return next(filter(Path.exists, paths), None)


def guards(document: Document, parameters: Parameters) -> Guards | None:
    """A layer's check kept the scalars and ranks of its example, if that can still be found."""
    if not (path := _example(document)):
        return None
    named = parameters.bind(*torch.load(path, map_location="meta", weights_only=True)) or {}
    example = describe(parameters.significant(named))
    tensors = {name: leaf for name, leaf in example if isinstance(leaf, TensorType)}
    floats = (t for t in tensors.values() if t.dtype.is_floating_point and t.dtype.itemsize > 1)
    lead = next(floats, next(iter(tensors.values())))
    fixed = {0, 1, *(int(leaf) for _, leaf in example if isinstance(leaf, str) and leaf.isdigit())}

    def varied(tensor: TensorType, dtype: torch.dtype) -> TensorType:
        """As another case of that check had it."""
        has_batch = len(tensor.shape) == len(lead.shape) and lead.shape[:1] == (1,)
        shape = tuple(
            size if size in fixed and not (has_batch and axis == 0 and size == 1) else size + 1
            for axis, size in enumerate(tensor.shape)
        )
        is_cast = tensor.dtype == lead.dtype and lead.dtype.is_floating_point
        return tensor._replace(dtype=dtype if is_cast else tensor.dtype, shape=shape)

    others = [
        tuple((n, varied(tensors[n], dtype) if n in tensors else leaf) for n, leaf in example)
        for dtype in _DTYPES
    ]
    return Guards.of([example, *others], with_shapes=True)
