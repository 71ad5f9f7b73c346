"""`layerops.all_reduce` as production calls it. Each plain function here runs on every rank."""

import functools
import gc
import os
import signal
import stat
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import layerops
from forked_ranks import launcher
from layerops.collectives import gpu
from layerops.collectives.backend import reference

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def launch(compiled_adders):
    with launcher() as launch:
        yield launch


def ran(x, group=None):
    """The implementation that the record names, for a call whose result is right."""
    with layerops.record() as calls:
        out = layerops.all_reduce(x, group)
    torch.testing.assert_close(out, reference(x, group))
    [(op, name)] = calls
    assert op == "all_reduce" and out.is_contiguous()
    return name


def segments():
    links = (path for path in Path("/proc/self/fd").iterdir() if path.exists())
    return [link for link in links if "memfd:layerops" in os.readlink(link)]


def routes(rank):
    square = torch.randn(64, 64)
    inputs = [
        square[0].half(),
        torch.randn(2**19 + 3),
        torch.tensor(1.0),
        square.T,
        square.double(),
    ]
    inputs += [torch.arange(5), torch.empty(0), square.T if rank == 1 else square]
    return [ran(x) for x in inputs]


def test_the_record_says_what_ran_and_all_ranks_run_the_same(launch):
    assert launch(routes, 4) == [["one_shot", "two_shot", "one_shot", *["backend"] * 5]] * 4


def exact_sums(rank):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for count in (1, 31, 4099, 2**21 + 77):
            x = torch.randn(count).to(dtype)
            expected = reference(x)
            for name in ("one_shot", "two_shot"):
                with layerops.use(all_reduce=name):
                    assert torch.equal(layerops.all_reduce(x), expected), (name, dtype, count)
    return True


@pytest.mark.parametrize("size", [1, 2, 3])
def test_both_algorithms_give_the_definitions_bits(launch, size):
    assert all(launch(exact_sums, size))


def in_pairs(rank):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    with pytest.raises(ValueError, match="not a member"):
        layerops.all_reduce(torch.ones(1), pairs[1 - rank % 2])
    x = torch.tensor([10.0**rank])
    return [layerops.all_reduce(x, group).item() for group in (pairs[rank % 2], None)]


def test_groups_are_summed_apart(launch):
    assert launch(in_pairs, 4) == [[101, 1111], [1010, 1111]] * 2


def unequal_inputs(rank):
    with pytest.raises(ValueError, match=r"3 of torch\.float32; 4 of torch\.float32"):
        layerops.all_reduce(torch.ones(3 + rank))
    with pytest.raises(ValueError, match=r"float16; 2 of torch\.bfloat16"):
        layerops.all_reduce(torch.ones(2, dtype=(torch.float16, torch.bfloat16)[rank]))
    with layerops.use(all_reduce="symmetric"), pytest.raises(layerops.Unsupported, match="a GPU"):
        layerops.all_reduce(torch.ones(2))
    choice = layerops.use(all_reduce=("one_shot", "two_shot")[rank])
    with choice, pytest.raises(ValueError, match="must choose alike"):
        layerops.all_reduce(torch.ones(2))
    return ran(torch.ones(2))


def test_bad_input_raises_on_every_rank_and_the_group_goes_on(launch):
    assert launch(unequal_inputs) == ["one_shot"] * 2


def unusual_inputs(rank):
    x = torch.full((4,), 1.0 + rank)
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x has no values"):
        layerops.all_reduce(freed)
    with pytest.raises(TypeError, match="dense"):
        layerops.all_reduce(torch.nested.nested_tensor([x, x]))
    inputs = torch._neg_view(x), torch._efficientzerotensor(4), torch.complex(x, x).conj()
    first, second, third = (layerops.all_reduce(each if rank else each.clone()) for each in inputs)
    return first.tolist(), second.tolist(), third.imag.tolist()


def test_a_tensor_is_summed_by_its_values(launch):
    assert launch(unusual_inputs) == [[[-3] * 4, [0] * 4, [-3] * 4]] * 2


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="init_process_group"):
        layerops.all_reduce(torch.ones(2))
    with pytest.raises(TypeError, match="must be a tensor"):
        layerops.all_reduce([1.0])
    with pytest.raises(ValueError, match="it has reference, backend, one_shot"):
        layerops.use(all_reduce="numba")


def one_dies(rank):
    x = torch.ones(100)
    layerops.all_reduce(x)
    assert {stat.S_IMODE(link.stat().st_mode) for link in segments()} == {0o600}
    if rank == 0:  # The one that made the memory.
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistError) as error:
        layerops.all_reduce(x)
    with pytest.raises(dist.DistError, match="cannot be used again"):
        layerops.all_reduce(x)
    return str(error.value)


def test_a_dead_rank_is_an_error_on_the_others_and_leaves_no_memory(launch):
    before = set(os.listdir("/dev/shm"))
    assert launch(one_dies, 3, timeout=3600) == [None, *["rank 0 died, or left the group"] * 2]
    assert set(os.listdir("/dev/shm")) <= before


def one_stays_away(rank):
    layerops.all_reduce(torch.ones(1))
    if rank == 1:
        return time.sleep(3)
    with pytest.raises(dist.DistError, match="rank 1 did not arrive in 2 s"):
        layerops.all_reduce(torch.ones(1))
    return True


@pytest.mark.slow
def test_the_groups_timeout_holds(launch):
    assert launch(one_stays_away, timeout=2) == [True, None]


def destroyed(rank):
    layerops.all_reduce(torch.ones(1), group := dist.new_group())
    held = len(segments())
    dist.destroy_process_group(group)
    del group
    gc.collect()
    return held > 0, len(segments())


def test_destroying_a_group_frees_its_memory(launch):
    assert launch(destroyed) == [[True, 0]] * 2


def one_is_elsewhere(rank):
    with mock.patch("os.readlink", return_value="/some/other/file"):
        return ran(torch.randn(8)), len(segments())


def test_ranks_that_share_no_memory_use_the_back_end(launch):
    assert launch(one_is_elsewhere) == [["backend", 0]] * 2


def staged_for_symmetric_memory(rank):
    """Gloo stands in for torch's GPU kernels, behind their real schemas and with their limits."""
    used = set()

    def stand_in(name, tensor, operation, group_name):
        assert tensor.dtype != torch.float16 and tensor.nbytes % 16 == 0
        assert (operation, group_name) == ("sum", dist.group.WORLD.group_name)
        used.add(name)
        dist.all_reduce(total := tensor if name.endswith("_") else tensor.clone())
        return total

    library = torch.library.Library("symm_mem", "IMPL")
    for name in ("one_shot_all_reduce", "two_shot_all_reduce_"):
        library.impl(name, functools.partial(stand_in, name), "CPU")
    with mock.patch.multiple(
        "torch.distributed._symmetric_memory", empty=torch.empty, rendezvous=mock.DEFAULT
    ):
        for x in (torch.randn(5, 3).T.half(), torch.randn(2**21 + 3).bfloat16(), torch.ones(0)):
            torch.testing.assert_close(gpu.symmetric(x), reference(x))
    return len(used)


def test_any_input_is_staged_as_symmetric_memory_needs(launch):
    assert launch(staged_for_symmetric_memory, 3) == [2] * 3


def traced(rank):
    x = torch.ones(4, requires_grad=True)
    with torch.inference_mode():
        layerops.all_reduce(torch.ones(4))
    (layerops.all_reduce(x) * (rank + 1)).sum().backward()
    compile = torch.compile(fullgraph=True, backend="aot_eager")
    doubled = compile(lambda x, group: 2 * layerops.all_reduce(x, group))
    outputs = [doubled(x.detach(), group) for group in (None, dist.group.WORLD)]
    return [tensor[0].item() for tensor in (x.grad, *outputs)]


@pytest.mark.slow
def test_gradients_and_torch_compile(launch):
    assert launch(traced) == [[3, 4, 4]] * 2
