"""Names the tensors in whatever a layer returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

Outputs = dict[str, Tensor]


def _named(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    elif torch.overrides.is_tensor_like(value):
        yield name, torch.clone(value)
    elif isinstance(value, bool | int | float):
        yield name, torch.tensor(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        yield from _named(name, vars(value))
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(f"{name}[{key!r}]", item)


def named_outputs(result: Any) -> Outputs:
    return dict(_named("output", result))
