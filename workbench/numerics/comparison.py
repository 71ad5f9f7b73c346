"""Judges the outputs of one call."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from workbench.cases.layouts import bits
from workbench.cases.recipe import Case, dtype_name
from workbench.checking.calling import Outputs
from workbench.checking.expectations import Expected
from workbench.checking.report import CaseResult, rounded
from workbench.checking.rule import Standard, as_rows, largest

# Second opinions on a huge output are slow, and there they do not widen a limit this many times.
_GROSS, _GROSS_ELEMENTS = 1000, 2_000_000


def describe_tensor(tensor: Tensor) -> str:
    strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}{strides}"


def mismatch(case: Case, outputs: Outputs, expected: Expected) -> CaseResult | None:
    """A failure if the outputs are not the reference's in number, dtype or shape."""
    forward = [name for name in expected.standards if name not in outputs]
    for name in (name for name in expected.standards if name in outputs):
        output, reference = outputs[name], expected.standards[name].reference
        if output.dtype != reference.dtype or output.shape != reference.shape:
            kind = "wrong_dtype" if output.dtype != reference.dtype else "wrong_shape"
            got, wanted = (f"{dtype_name(t.dtype)}{list(t.shape)}" for t in (output, reference))
            return CaseResult(case, "failed", kind, f"{name} is {got}, not {wanted}", name)
    if forward or len(outputs) != len(expected.standards):
        got = ", ".join(outputs) or "no tensor (a kernel that works in place declares `mutates`)"
        detail = f"it gives {got}; the reference gives {', '.join(expected.standards)}"
        return CaseResult(case, "failed", "wrong_outputs", detail)
    return None


def compare(
    case: Case, outputs: Outputs, expected: Expected, seek_second_opinions: Callable[[], None]
) -> CaseResult:
    """The result for the output that is nearest its limit, or furthest past it."""
    result, nearest = CaseResult(case, "passed"), -1.0
    elements = identical = 0
    for name, standard in expected.standards.items():
        output = outputs[name]
        same = output.numel() - int((bits(output) != bits(standard.reference)).count_nonzero())
        elements, identical = elements + output.numel(), identical + same
        error = standard.error if same == output.numel() else largest(standard.errors(output))
        allowed = standard.limit if standard.scale is not None else 0.0
        if error > allowed:
            error = largest(standard.errors_near_overflow(output))
            is_gross = error > _GROSS * allowed > 0 and output.numel() >= _GROSS_ELEMENTS
            if math.isfinite(error) and not is_gross:
                seek_second_opinions()
                allowed = max(allowed, standard.wider_limit)
                error = largest(standard.errors_near_overflow(output))
        if error > allowed:
            kind, detail = _worst_element(name, output, standard, error, allowed)
            return CaseResult(case, "failed", kind, detail, name, error, allowed)
        if allowed and error / allowed > nearest:
            nearest = error / allowed
            result = replace(result, output=name, error=error, allowed=allowed)
    return replace(result, elements=elements, identical=identical)


def wrong_elements(output: Tensor, standard: Standard, allowed: float) -> Tensor:
    return ~(standard.errors_near_overflow(output).abs() <= allowed)


def index_of(flat: int, shape: torch.Size) -> list[int]:
    return [int(at) for at in torch.unravel_index(torch.tensor(flat), shape)] if shape else []


def _worst_element(
    name: str, output: Tensor, standard: Standard, error: float, allowed: float
) -> tuple[str, str]:
    sizes = standard.errors_near_overflow(output).abs().nan_to_num(math.inf, math.inf)
    flat = int(sizes.argmax())
    got, truth = (t.flatten()[flat].item() for t in (as_rows(output), standard.truth))
    count = f"{int((sizes > allowed).sum()):,} of {output.numel():,} elements are wrong"
    where = f"{name}{index_of(flat, output.shape) or ''}"
    if standard.scale is None:
        return "wrong_values", f"{where} is {got}, not {truth}; {count}"
    said = f"{where} is {got:.7g}, not {truth:.7g}"
    if math.isfinite(error):
        return (
            "wrong_values",
            f"{said}: {rounded(error)} units off, where {rounded(allowed)} pass; {count}",
        )
    return "not_finite" if math.isfinite(truth) else "lost_nan", f"{said}; {count}"
