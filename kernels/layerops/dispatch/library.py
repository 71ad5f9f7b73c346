"""Registers an op with torch.library, so that tracers and autograd see through raw pointers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from layerops.spec import Spec

_library = torch.library.Library("layerops", "FRAGMENT")


def without_gradients(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """A call of a `custom_op` passes through layers of Python that cost more than most kernels."""
    _library.define(name + schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"layerops::{name}", fake, lib=_library)
    return getattr(torch.ops.layerops, name).default


def _contiguous(result: Tensor | tuple[Tensor, ...]) -> Any:
    return (*map(Tensor.contiguous, result),) if type(result) is tuple else result.contiguous()  # type: ignore[union-attr]


def register(spec: Spec, run: Callable[..., Any], at_site: bool = False) -> Callable[..., Any]:
    """`torch.ops.layerops.<name>`: forward by `run`, gradients by the reference.

    `<name>_at` takes a site's key first.
    """

    # torch leaves out the last arguments when they have their defaults.
    parameters = inspect.signature(spec.reference).parameters.values()
    defaults = [None] * at_site + [parameter.default for parameter in parameters]

    def reference(*args: Any) -> Any:
        return spec.reference(*args[at_site:])

    def wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
        # A compiler relies on the fake's strides, whichever implementation runs later.
        return lambda *args: _contiguous(function(*args, *defaults[len(args) :]))

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in inputs))
        ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in inputs]

    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        args = [c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants)]
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]

        def forward(*leaves: Tensor) -> list[Tensor]:
            given = dict(zip(wanted, leaves))
            return tree_leaves(reference(*(given.get(i, arg) for i, arg in enumerate(args))))

        pull_back = torch.func.vjp(forward, *(args[index] for index in wanted))[1]
        gradients = dict(zip(wanted, pull_back(list(incoming))))
        return tuple(gradients.get(index) for index in range(len(ctx.needs_input_grad)))

    def fake(*args: Any) -> Any:
        spec.validate(*args[at_site:])
        return reference(*args)

    schema = torch.library.infer_schema(spec.reference, mutates_args=())
    name = spec.name
    if at_site:
        name, schema = f"{name}_at", schema.replace("(", "(str site, ", 1)
    op = torch.library.custom_op(f"layerops::{name}", wrapped(run), mutates_args=(), schema=schema)
    op.register_fake(wrapped(fake))
    op.register_autograd(backward, setup_context=save)
    if not at_site:
        return op
    light = without_gradients(f"{name}_inference", schema, wrapped(run), wrapped(fake))
    return lambda *args: op(*args) if torch.is_grad_enabled() else light(*args)
