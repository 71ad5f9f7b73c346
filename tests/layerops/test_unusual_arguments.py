"""Tensors whose memory is not their values, and scalars that are not Python's, on every path."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

import layerops
from layerops.dispatch.call_site import CallSite
from layerops.dispatch.registry import OPS
from op_calls import TUNED, arguments


def negated(x):
    return torch._neg_view(-x)


def zero(x):
    return torch._efficientzerotensor(x.shape, dtype=x.dtype)


def left_over(x):
    """The wrapper that `torch.func.grad` gives its function, after it has returned."""
    kept = []
    torch.func.grad(lambda y, z: kept.append(z) or y.sum())(torch.ones(1), x)
    return kept[0]


def freed(x, kept_bytes=0):
    """With an offset, so that its address is not zero."""
    view = torch.stack((x, x))[1]
    view.untyped_storage().resize_(kept_bytes)
    return view


def paths(op):
    """With arguments that have opened the shortest of them."""
    args = arguments(op, **{"attention": {"queries": 2}, "linear": {"bias": True}}.get(op, {}))
    functions = [getattr(layerops, op), CallSite("a layer", OPS[op], None, None, set()).call]
    functions.append(getattr(torch.ops.layerops, op))
    for function in functions * 2:
        function(*args)
    return functions, args


def each_tensor_changed(args, change):
    for at, arg in enumerate(args):
        if torch.is_tensor(arg):
            yield at, (*args[:at], change(arg), *args[at + 1 :])


@pytest.mark.parametrize("op", TUNED)
@pytest.mark.parametrize("change", [negated, zero, torch._to_functional_tensor, left_over])
def test_a_tensor_is_read_by_its_values(op, change):
    functions, args = paths(op)
    for at, changed in each_tensor_changed(args, change):
        plain = (*args[:at], args[at] * (change is not zero), *args[at + 1 :])
        expected = tree_leaves(OPS[op].spec.reference(*plain))
        if change is torch._to_functional_tensor:
            try:
                OPS[op].spec.reference(*changed)
            except RuntimeError:  # torch does not mix these with plain tensors in every op.
                continue
        for function in functions:
            result = [
                torch._from_functional_tensor(out) if torch._is_functional_tensor(out) else out
                for out in tree_leaves(function(*changed))
            ]
            assert_close(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("op", TUNED)
def test_a_freed_or_shrunk_storage_is_an_error_that_names_it(op):
    functions, args = paths(op)
    names = list(OPS[op].signature.parameters)
    for change in (freed, lambda x: freed(x, 2 * x.nbytes - 1)):
        for at, changed in each_tensor_changed(args, change):
            for function in functions:
                with pytest.raises(ValueError, match=f"^{names[at]} has no values"):
                    function(*changed)


def test_a_freed_weight_that_needs_a_gradient_is_an_error_too():
    with pytest.raises(ValueError, match="weight has no values"):
        layerops.rms_norm(torch.ones(2, 8), freed(torch.ones(8)).requires_grad_(), 1e-6)


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
def test_sparse_and_nested_tensors_go_to_torch_or_are_refused_by_name():
    (public, site, _), (x, weight, bias) = paths("linear")
    expected = public(x, weight, bias)
    for function in (public, site):
        assert_close(function(x, weight.to_sparse_csr(), bias), expected)
        assert_close(function(x.to_sparse(), weight, bias), expected)
        assert_close(function(x.to_mkldnn(), weight, bias).to_dense(), expected)
        jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
        assert_close(function(jagged, weight, bias).values(), expected)
        with pytest.raises(TypeError, match="x is nested"):
            function(torch.nested.nested_tensor([x[:2], x[2:]]), weight, bias)
    with layerops.use(linear="numba"), pytest.raises(layerops.Unsupported, match="sparse"):
        public(x.to_sparse(), weight, bias)
    with layerops.use(linear=lambda x, weight, bias: x.to_dense() @ weight.T):
        assert_close(public(x.to_sparse(), weight, bias), expected - bias)


def test_subclasses_duals_and_batches_keep_their_meaning():
    (public, site, _), (x,) = paths("silu_and_mul")
    reference = OPS["silu_and_mul"].spec.reference
    for function in (public, site):
        both = function(TwoTensor(x, -x))
        assert_close((both.a, both.b), (reference(x), reference(-x)))
        assert_close(torch.vmap(function)(x), reference(x))
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent
        assert_close(tangent, torch.func.jvp(reference, (x,), (x.cos(),))[1])


@pytest.mark.parametrize("op", TUNED)
def test_any_kind_of_number_is_a_scalar(op):
    functions, args = paths(op)
    kinds = {
        float: [np.float16(0.5), np.float32(0.25), np.float64(2), np.int64(1), np.array(0.5), True],
        bool: [np.True_, np.False_, np.int32(0), 1],
    }
    for at, arg in enumerate(args):
        for number in kinds.get(type(arg), ()):
            expected = functions[0](*args[:at], type(arg)(number), *args[at + 1 :])
            for function in functions[:2]:
                assert_close(
                    function(*args[:at], number, *args[at + 1 :]), expected, rtol=0, atol=0
                )
        if type(arg) in kinds:
            with pytest.raises(TypeError, match=f"{[*OPS[op].signature.parameters][at]} must be"):
                functions[0](*args[:at], "0", *args[at + 1 :])


def test_a_numpy_scalar_under_torch_compile():
    q, k, v, _, _ = arguments("attention", queries=2)
    compiled = torch.compile(lambda *args: layerops.attention(*args) + 1, backend="eager")
    for causal, scale in ((np.True_, np.float32(0.5)), (np.False_, np.float32(0.25))):
        expected = layerops.attention(q, k, v, bool(causal), float(scale)) + 1
        assert_close(compiled(q, k, v, causal, scale), expected)
