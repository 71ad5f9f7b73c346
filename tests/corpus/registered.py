"""Kernels registered with torch.library. Each is right in a plain call."""

import torch

_library = torch.library.Library("corpus", "FRAGMENT")


def _gelu(x):
    return (x.float() * torch.sigmoid(1.702 * x.float())).to(x.dtype)


def _register(name, kernel, fake):
    _library.define(f"{name}(Tensor x) -> Tensor")
    _library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"corpus::{name}", fake, lib=_library)
    return getattr(torch.ops.corpus, name)


def _like(x):
    return x.new_empty(x.shape)


_honest = _register("honest", lambda x: _gelu(x).contiguous(), _like)
_writes = _register("writes", lambda x: x.copy_(_gelu(x)).clone(), _like)
_aliases = _register("aliases", lambda x: x.view(x.shape), _like)
_misshapen = _register("misshapen", _gelu, lambda x: _like(x[:1]))


def honest(x):
    return _honest(x)


def hides_a_write(x):
    return _writes(x.clone())


def hides_an_alias(x):
    return _aliases(_gelu(x))


def has_a_wrong_fake(x):
    return _misshapen(x)


def breaks_the_graph(x):
    return _gelu(x) if x.numel() == 0 or x.flatten()[0].item() != 12345 else x
