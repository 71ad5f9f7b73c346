"""Ops on chips that no target names. Each function needs a process of its own, for the fake GPU."""

import contextlib
import dataclasses
import logging
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import layerops
from layerops.dispatch.registry import OPS
from workbench.core.chips import CHIPS
from workbench.core.targets import Target
from workbench.devices.factory import open_device


def gpu(capability, kilobytes):
    name = "sm_{}{}".format(*capability)
    changes = {"name": name, "capability": capability, "shared_bytes": kilobytes * 1024}
    chip = dataclasses.replace(CHIPS["sm_80"], **changes)
    device = open_device(Target(f"fake:cuda:{name}", chip=chip), mock.Mock())
    device.start_job()
    return device


def noise(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def attending(queries, size, dtype=torch.float16):
    return *(noise(1, 1, each, size, dtype=dtype) for each in (queries, 48, 48)), True, 0.1


def quantised(rows, dtype):
    words = torch.randint(-(2**31), 2**31, (129, 8), dtype=torch.int32)
    return noise(rows, 128, dtype=dtype), words[1:], noise(1, 64, dtype=dtype) / 50, words[:1]


def ran(device, op, *args):
    """What the op ran as, when it gives the right result by the fast path and the slow one."""
    expected = OPS[op].spec.reference(*args)
    with device.for_reference():  # The fake GPU with no verdict, so that errors reach the op.
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.cuda(), args)
        results = [getattr(layerops, op)(*args)]
        with layerops.record() as calls:
            results.append(getattr(layerops, op)(*args))
    assert_close(results, [expected] * 2, atol=0.06, rtol=0.03)
    [(_, name)] = calls
    return name


@contextlib.contextmanager
def logged():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("layerops").addHandler(handler)
    yield messages


def the_largest_blocks_fit(major, minor, kilobytes):
    device = gpu((int(major), int(minor)), int(kilobytes))
    calls = [("attention", *attending(*each)) for each in ((40, 128), (1, 256))]
    calls += [("linear", noise(4, 512), noise(8, 512) / 20, None)]
    calls += [("awq_gemm", *quantised(16, torch.bfloat16))]
    assert [ran(device, *call) for call in calls] == ["triton"] * len(calls)


def every_block_fits(major, minor, kilobytes):
    device = gpu((int(major), int(minor)), int(kilobytes))
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        calls = [("attention", *attending(q, d, dtype)) for q in (1, 40) for d in (64, 128, 256)]
        calls += [("awq_gemm", *quantised(rows, dtype)) for rows in (1, 16, 40)]
        weight = noise(8, 512, dtype=dtype) / 20
        calls += [("linear", noise(rows, 512, dtype=dtype), weight, None) for rows in (1, 4, 16)]
        calls += [("layer_norm", *noise(3, 8192, dtype=dtype), 1e-5)]
        for call in calls:
            with layerops.use(**{call[0]: "triton"}):
                assert ran(device, *call) == "triton"


def what_cannot_be_built_goes_to_torch():
    from triton import knobs

    device, x = gpu((8, 0), 1), noise(2, 64)
    with logged() as messages:
        assert ran(device, "attention", *attending(1, 64)) == "aten"
        [message] = messages
        assert "attention" in message and "shared memory" in message
        with layerops.use(attention="triton"), pytest.raises(Exception, match="shared memory"):
            ran(device, "attention", *attending(1, 64))

        refusing = mock.Mock(side_effect=RuntimeError("no such instruction"))
        with mock.patch.object(knobs.runtime, "jit_cache_hook", refusing):
            assert ran(device, "silu_and_mul", x) == "reference"
        assert refusing.call_count == 1 and "no such instruction" in messages[1]
        assert ran(device, "silu_and_mul", x.float()) == "triton"

    with device.for_reference():
        x = x.float().cuda()
        views = torch._neg_view(-x), torch._efficientzerotensor(x.shape, device="cuda")
        results = [layerops.silu_and_mul(each) for each in (x, *views)]
        freed = x.clone()[1:]
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="x has no values"):
            layerops.silu_and_mul(freed)
    assert torch.equal(results[0], results[1]) and not results[2].any()


def a_bad_cache_heals():
    from triton import knobs

    from layerops.gpu.launching import forget_launches
    from layerops.ops.activations.gpu import activation_kernel

    device, x, hits = gpu((8, 0), 163), noise(2, 64), []
    knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

    def is_from_the_cache():
        device.start_job()
        activation_kernel.device_caches.clear()
        forget_launches()
        assert ran(device, "silu_and_mul", x) == "triton"
        return hits.pop()

    def flip(path):
        content = path.read_bytes()
        path.write_bytes(content[:100] + bytes([content[100] ^ 1]) + content[101:])

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        assert [is_from_the_cache(), is_from_the_cache()] == [False, True]
        for pattern, damage in (
            ("*.json", lambda path: os.truncate(path, 40)),
            ("*.cubin", flip),
            ("*.cubin", Path.unlink),
        ):
            for path in Path(folder).rglob(pattern):
                damage(path)
            assert [is_from_the_cache(), is_from_the_cache()] == [False, True]

        os.environ["TRITON_CACHE_DIR"] = full = f"{folder}/full"
        replace = os.replace

        def fill_up(source, target):
            if target.startswith(full) and target.endswith(".cubin"):
                raise OSError(28, os.strerror(28))
            replace(source, target)

        with mock.patch("os.replace", fill_up), logged() as messages:
            assert not is_from_the_cache()
        assert "No space" in messages[0]
    os.environ["TRITON_CACHE_DIR"] = "/dev/null/cache"
    assert not is_from_the_cache()
    assert knobs.cache.manager_class is None


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
