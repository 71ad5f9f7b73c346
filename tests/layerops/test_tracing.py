"""Every op under torch.compile, torch.export and autograd."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import layerops
import workbench
from layerops.dispatch.registry import OPS
from op_calls import TUNED, arguments

pytestmark = pytest.mark.sweep


def needing_gradients(args):
    return tree_map_only(
        torch.Tensor, lambda t: t.clone().requires_grad_(t.is_floating_point()), args
    )


@pytest.mark.parametrize("op", OPS)
def test_it_passes_opcheck(op):
    torch.library.opcheck(getattr(torch.ops.layerops, op).default, needing_gradients(arguments(op)))


@pytest.mark.parametrize("op", OPS)
def test_a_compiled_graph_runs_what_an_eager_call_runs(op):
    args, public = arguments(op), getattr(layerops, op)
    traced = torch.compile(public, fullgraph=True, backend="aot_eager")
    with layerops.record() as calls:
        assert_close(traced(*args), public(*args))
    assert calls == {(op, "aten" if op == "attention" else "numba"): 2}  # It has 19 queries.


@pytest.mark.parametrize("op", OPS)
def test_it_exports(op):
    workbench.check(op, target="cpu", cases="float32 mode=exported").assert_passed()


@pytest.mark.parametrize("op", TUNED)
def test_each_gradient_predicts_a_finite_difference(op):
    torch.manual_seed(0)
    args, step = needing_gradients(arguments(op)), 1e-6
    with layerops.use(**{op: "numba"}), layerops.record() as calls:
        outputs = tree_leaves(getattr(layerops, op)(*args))
    incoming = [torch.randn_like(out) for out in outputs]
    torch.autograd.backward(outputs, incoming)
    assert calls == {(op, "numba"): 1}

    def loss(at, change):
        exact = list(
            tree_map_only(torch.Tensor, lambda t: t.double() if t.requires_grad else t, args)
        )
        exact[at] = exact[at] + change
        results = tree_leaves(OPS[op].spec.reference(*exact))
        return sum((result * weight).sum() for result, weight in zip(results, incoming))

    for at, arg in enumerate(args):
        if torch.is_tensor(arg) and arg.requires_grad:
            direction = torch.randn_like(arg).double()
            slope = (loss(at, step * direction) - loss(at, -step * direction)) / (2 * step)
            assert abs((arg.grad * direction).sum() - slope) < 1e-4 * arg.grad.norm()


@pytest.mark.parametrize("op", TUNED)
def test_a_backward_check_passes_on_packed_and_sliced_inputs(op):
    workbench.check(
        op, "numba", target="cpu", backward=True, cases=["", "layout=sliced"]
    ).assert_passed()


def test_a_bias_that_needs_a_gradient_gets_one():
    x, weight, bias = arguments("linear", bias=True)
    layerops.linear(x, weight, bias)
    layerops.linear(x, weight, bias.requires_grad_()).sum().backward()
    assert bias.grad.eq(len(x)).all()


@pytest.mark.parametrize("name", ["aten", "numba"])
def test_rms_norms_gradients_pass_in_every_case(name):
    workbench.check("rms_norm", name, target="cpu", backward=True).assert_passed()
