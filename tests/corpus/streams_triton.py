"""Kernels whose faults only a real GPU shows. Each is right in eager mode on the default stream."""

import torch
import triton
import triton.language as tl


def _quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def uses_the_default_stream(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return _quick_gelu(x)


def waits_for_the_device(x):
    return _quick_gelu(x) if x.numel() and x.flatten()[0].item() != 12345 else _quick_gelu(x + 0)


@triton.jit
def _store_at(Addresses):
    tl.store(tl.load(Addresses).to(tl.pointer_type(tl.float32)), 1.0)


def stores_to_a_wild_address(x):
    _store_at[(1,)](torch.full((1,), 4096, device=x.device))
    return _quick_gelu(x)
