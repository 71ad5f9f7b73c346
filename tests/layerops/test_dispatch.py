"""Which implementation runs a call, shown on `rms_norm`."""

import asyncio
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import layerops
from layerops.ops.rms_norm.spec import rms_norm as reference

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def inputs(*shape, dtype=torch.float32, weight_dtype=None):
    random = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, generator=random) for size in (shape, shape[-1:]))
    return x.to(dtype), weight.to(weight_dtype or dtype), 1e-6


def ran(*args):
    with layerops.record() as calls:
        layerops.rms_norm(*args)
    [(_, name)] = calls
    return name


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 5), max_size=3),
    st.integers(1, 150),
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
    st.randoms(use_true_random=False),
)
def test_any_view_and_any_pair_of_dtypes(leading, width, dtype, weight_dtype, random):
    x, weight, eps = inputs(*leading, width, dtype=dtype, weight_dtype=weight_dtype)
    order = random.sample(range(x.ndim), x.ndim)
    view = x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])
    expected = reference(x.double(), weight.double(), eps).to(dtype)
    assert_close(layerops.rms_norm(view, weight, eps), expected)


def test_the_default_is_the_tuned_kernel_that_takes_the_input():
    assert ran(*inputs(2, 8)) == "numba"
    assert ran(*inputs(2, 8, dtype=torch.float64)) == "reference"
    x, weight, eps = inputs(2, 8)
    assert ran(x.to("meta"), weight.to("meta"), eps) == "reference"
    assert layerops.rms_norm(x.requires_grad_(), weight=weight, eps=eps).requires_grad


def test_an_implementation_asked_for_by_name_runs_or_raises():
    with layerops.use(rms_norm="reference"):
        assert ran(*inputs(2, 8)) == "reference"
    with layerops.use(rms_norm="triton"), pytest.raises(layerops.Unsupported, match="GPU"):
        layerops.rms_norm(*inputs(2, 8))
    with pytest.raises(ValueError, match="it has reference"):
        layerops.use(rms_norm="numbaa")


def test_a_callables_traits_are_obeyed():
    @layerops.kernel(supports=lambda x, *_: len(x) == 2, mutates="x")
    def mine(x, weight, eps):
        x.copy_(layerops.rms_norm(x, weight, eps))

    x, weight, eps = inputs(2, 8)
    with layerops.use(rms_norm=mine), layerops.record() as calls:
        assert_close(layerops.rms_norm(x, weight, eps), reference(*inputs(2, 8)))
        layerops.rms_norm(*inputs(3, 8))
    assert torch.equal(x, inputs(2, 8)[0])
    assert calls == {("rms_norm", "mine"): 1, ("rms_norm", "numba"): 2}


def test_use_is_local_to_its_thread_or_task():
    seen = []

    async def task(name):
        with layerops.use(rms_norm=name):
            await asyncio.sleep(0)
            seen.append(ran(*inputs(2, 8)))

    async def both():
        await asyncio.gather(task("reference"), task("numba"))

    asyncio.run(both())
    with layerops.use(rms_norm="reference"):
        thread = threading.Thread(target=lambda: seen.append(ran(*inputs(2, 8))))
        thread.start()
        thread.join()
    assert seen == ["reference", "numba", "numba"]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"weight": torch.ones(7)}, ValueError, r"shape \[8\], not \[7\]"),
        ({"weight": torch.ones(1, 8)}, ValueError, "shape"),
        ({"weight": torch.ones(8, device="meta")}, ValueError, "is on meta"),
        ({"weight": None}, TypeError, "must be a tensor"),
        ({"x": torch.ones(2, 8, dtype=torch.int32)}, TypeError, "float"),
        ({"x": torch.tensor(1.0)}, ValueError, "dimensions"),
        ({"eps": -1.0}, ValueError, "eps"),
        ({"eps": "1e-6"}, TypeError, "eps"),
    ],
)
def test_bad_arguments_raise(change, error, words):
    layerops.rms_norm(*inputs(2, 8))  # So that the fast path is loaded.
    with pytest.raises(error, match=words):
        layerops.rms_norm(*(dict(zip(("x", "weight", "eps"), inputs(2, 8))) | change).values())


def test_a_lazily_negated_view_is_read_right():
    x, weight, eps = inputs(3, 1)
    layerops.rms_norm(x, weight, eps)
    negated = torch.complex(x, x).conj().imag
    assert_close(layerops.rms_norm(negated, weight, eps), reference(-x, weight, eps))
    assert_close(layerops.rms_norm(x, negated[0], eps), reference(x, -x[0], eps))
