"""Reduces one case's errors to what a view can show, in the worker."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.candidates.snapshot import Snapshot
from workbench.core.errors import UsageError
from workbench.core.reports.diff import ULP_EDGES, Diff, Element
from workbench.devices.device import Device
from workbench.jobs.check.case_runner import CaseRun, KernelCaseRunner
from workbench.jobs.requests import DiffRequest
from workbench.numerics.comparison import index_of
from workbench.numerics.tolerance import Tolerance, as_rows
from workbench.workers import cache
from workbench.workers.channel import Channel

_MOST_ROWS, _MOST_COLUMNS, _WORST = 48, 192, 8
_CHUNK = 2**20


@dataclass
class _Errors:
    summary: Diff
    sizes: Tensor
    values: Tensor
    expected: Tensor


# Zooming asks again for the same case, with another window.
_latest: dict[Any, _Errors] = {}


def run(request: DiffRequest, device: Device, channel: Channel) -> Diff:
    layer = request.layer
    parts = (layer.reference, layer.example, request.candidate, request.against)
    key = (
        layer.name,
        request.case,
        request.backward,
        request.output,
        *(p and p.digest for p in parts),
    )
    if request.window is None or not (found := _latest.get(key) or cache.get(key)):
        _latest.clear()
        if isinstance(found := _compare(request, device, channel), Diff):
            return found
        _latest[key] = found
        if layer.reference:  # This process ends with the job.
            cache.put(key, found)
    return _tile(found, request)


def _compare(request: DiffRequest, device: Device, channel: Channel) -> _Errors | Diff:
    def attempt(snapshot: Snapshot) -> CaseRun:
        device.start_job()
        runner = KernelCaseRunner(request.layer, snapshot, device, channel, request.backward)
        with contextlib.closing(runner.kernel.runner):
            return runner.attempt(runner.problem.complete(request.case, device.has_values))

    attempts = [attempt(each) for each in (request.candidate, request.against) if each]
    ours, case = attempts[0], attempts[0].result.case
    for each in attempts:
        if not each.outputs:
            return Diff(case, each.result.detail or "meta has no values")
    assert ours.expected
    name = request.output or ours.result.output or next(iter(ours.outputs))
    if name not in ours.outputs:
        raise UsageError(f"there is no {name!r}; the outputs are {', '.join(ours.outputs)}")
    tolerance, output = ours.expected.tolerances[name], ours.outputs[name]
    if output.numel() == 0:
        return Diff(case, f"{name} has no elements")
    summary = Diff(case, outputs=list(ours.outputs), output=name, shape=(*as_rows(output).shape,))
    summary.allowed = (
        0.5 if tolerance.scale is None else max(tolerance.limit, tolerance.wider_limit)
    )
    summary.reference_ulps = _ulps(as_rows(tolerance.reference), tolerance)
    if request.against:
        summary.against, theirs = request.against.name, attempts[1].outputs[name]
        tolerance = _held_to(theirs, tolerance)
    sizes = tolerance.errors_near_overflow(output).float().abs_()
    summary.ulps = _ulps(as_rows(output), tolerance)
    summary.worst = _worst(sizes, output, tolerance, ours.expected.tolerances[name].reference)
    return _Errors(summary, sizes, as_rows(output), tolerance.fp64)


def _held_to(other: Tensor, tolerance: Tolerance) -> Tolerance:
    """Another candidate's output in place of the fp64 reference, normalized alike."""
    rows = as_rows(other)
    if tolerance.scale is None:
        return Tolerance(other, rows)
    finite = rows.double().isfinite()
    scale = tolerance.scale.nan_to_num(1, 1, 1)
    return replace(tolerance, fp64=rows.double(), compared=finite, special=~finite, scale=scale)


def _ulps(rows: Tensor, tolerance: Tolerance) -> list[int]:
    counts, edges = torch.zeros(len(ULP_EDGES) + 1, dtype=torch.int64), torch.tensor(ULP_EDGES)
    for values, fp64 in zip(rows.flatten().split(_CHUNK), tolerance.fp64.flatten().split(_CHUNK)):
        errors = (values.double() - fp64).abs()
        if rows.is_floating_point():
            limits = torch.finfo(rows.dtype)
            errors /= (
                fp64.abs().clamp(min=limits.smallest_normal).log2().floor().exp2() * limits.eps
            )
        errors = errors[fp64.isfinite()].nan_to_num(math.inf)
        counts += torch.bucketize(errors.float(), edges).bincount(minlength=len(counts))
    return counts.tolist()


def _worst(sizes: Tensor, output: Tensor, tolerance: Tolerance, reference: Tensor) -> list[Element]:
    chunks = [chunk.topk(min(_WORST, len(chunk))) for chunk in sizes.flatten().split(_CHUNK)]
    places = torch.cat([chunk.indices + at * _CHUNK for at, chunk in enumerate(chunks)])
    order = torch.cat([chunk.values for chunk in chunks]).argsort(descending=True, stable=True)
    found = []
    for flat in places[order[:_WORST]].tolist():
        place = divmod(flat, sizes.shape[1])
        numbers = (
            t[place].item() for t in (as_rows(output), tolerance.fp64, as_rows(reference), sizes)
        )
        found.append(Element(index_of(flat, output.shape), *place, *numbers))
    return [element for element in found if element.error != 0]


def _tile(errors: _Errors, request: DiffRequest) -> Diff:
    height, width = errors.summary.shape
    top, bottom, left, right = request.window or (0, height, 0, width)
    top, left = min(max(top, 0), height - 1), min(max(left, 0), width - 1)
    bottom, right = min(max(bottom, top + 1), height), min(max(right, left + 1), width)
    inside = (slice(top, bottom), slice(left, right))
    block = (math.ceil((bottom - top) / _MOST_ROWS), math.ceil((right - left) / _MOST_COLUMNS))

    def pooled(grid: Tensor) -> Any:
        return F.max_pool2d(grid[None].float(), block, ceil_mode=True)[0].numpy()

    sizes = errors.sizes[inside]
    tile = replace(errors.summary, window=(top, bottom, left, right), block=block)
    tile.errors = pooled(sizes.nan_to_num(0, 0))
    tile.specials = pooled(sizes.isinf() + 2 * sizes.isnan().to(torch.uint8)).astype("u1")
    if block == (1, 1):
        tile.values, tile.expected = (
            t[inside].float().numpy() for t in (errors.values, errors.expected)
        )
    return tile
