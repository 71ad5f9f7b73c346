"""Every tuned op, in the situations that a server puts it in."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import layerops
from layerops.dispatch.registry import OPS
from op_calls import PRODUCTS, TUNED, arguments, batch


def decoding(op, size, **changes):
    """With so few queries that attention runs as our kernel."""
    return batch(op, size, **changes, **{"attention": {"queries": 2}}.get(op, {}))


@pytest.mark.parametrize("op", TUNED)
def test_threads_may_call_it_at_once(op):
    public, reference = getattr(layerops, op), OPS[op].spec.reference
    inputs = [decoding(op, size) for size in (1, 7, 16, 300, 301)]
    expected = [reference(*args) for args in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(lambda args: public(*args), inputs * 6)), expected * 6)


@pytest.mark.parametrize("op", TUNED)
def test_inference_mode_and_autocast_change_no_bit(op):
    public, args = getattr(layerops, op), decoding(op, 5, dtype="bfloat16")
    expected = public(*args)
    for mode in (torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert_close(public(*args), expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", TUNED)
def test_autocast_changes_no_dtype_in_a_large_batch(op):
    with torch.autocast("cpu"):
        outputs = tree_leaves(getattr(layerops, op)(*batch(op, 40)))
    assert {out.dtype for out in outputs} == {torch.float32}


@pytest.mark.parametrize("op", [op for op in TUNED if op not in PRODUCTS])
def test_a_weight_may_be_float32(op):
    public, args, count = (
        getattr(layerops, op),
        batch(op, 5, dtype="bfloat16"),
        OPS[op].spec.batched,
    )
    weights = [arg.float() if torch.is_tensor(arg) else arg for arg in args[count:]]
    assert_close(public(*args[:count], *weights), public(*args))


@pytest.mark.parametrize("op", TUNED)
def test_the_fast_path_takes_nothing_that_is_invalid(op):
    changes = {"attention": {"queries": 2}, "linear": {"bias": True}}.get(op, {})
    args, public = arguments(op, **changes), getattr(layerops, op)
    public(*args)
    for at, arg in enumerate(args):
        if not torch.is_tensor(arg):
            continue
        for altered in (
            arg[..., :-1],
            arg[:-1],
            arg[None],
            arg.to(torch.int32),
            arg.half(),
            arg.to("meta"),
        ):
            changed = (*args[:at], altered, *args[at + 1 :])
            try:
                OPS[op].spec.validate(*changed)
                OPS[op].spec.reference(*changed)
            except (ValueError, TypeError, IndexError):
                with pytest.raises((ValueError, TypeError, IndexError)):
                    public(*changed)
            else:
                assert_close(
                    public(*changed), OPS[op].spec.reference(*changed), rtol=4e-3, atol=4e-3
                )


@pytest.mark.parametrize("position", [-1, 300])
def test_a_position_outside_the_cache_raises(position):
    positions, *rest = arguments("rotary_embedding")
    positions[-1] = position
    with pytest.raises(IndexError, match="outside"):
        layerops.rotary_embedding(positions, *rest)
