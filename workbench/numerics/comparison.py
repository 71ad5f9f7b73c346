"""Compares the outputs of one call with the reference."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workbench.cases.layouts import bits
from workbench.cases.outputs import Outputs
from workbench.core.case import Case, dtype_name
from workbench.core.reports.check import CaseResult, rounded
from workbench.numerics.reference_cache import Expected, ReferenceCache
from workbench.numerics.tolerance import Tolerance, as_rows, largest

# Alternative references are slow on a huge output, and there never widen a limit this many times.
_GROSS, _GROSS_ELEMENTS = 1000, 2_000_000


def describe_tensor(tensor: Tensor) -> str:
    strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}{strides}"


def mismatch(case: Case, outputs: Outputs, references: Outputs) -> CaseResult | None:
    """A failure if the outputs are not the reference's in number, dtype or shape."""
    for name in (name for name in references if name in outputs):
        output, reference = outputs[name], references[name]
        if output.dtype != reference.dtype or output.shape != reference.shape:
            kind = "wrong_dtype" if output.dtype != reference.dtype else "wrong_shape"
            got, wanted = (f"{dtype_name(t.dtype)}{list(t.shape)}" for t in (output, reference))
            return CaseResult(case, "failed", kind, f"{name} is {got}, not {wanted}", name)
    if outputs.keys() != references.keys():
        got = ", ".join(outputs) or "no tensor (a kernel that works in place declares `mutates`)"
        detail = f"it gives {got}; the reference gives {', '.join(references)}"
        return CaseResult(case, "failed", "wrong_outputs", detail)
    return None


def compare(
    case: Case, outputs: Outputs, expected: Expected, references: ReferenceCache
) -> CaseResult:
    """The result for the first output that fails, or else for the one nearest its tolerance."""
    if failure := mismatch(case, outputs, expected.outputs):
        return failure
    result, nearest = CaseResult(case, "passed"), -1.0
    elements = identical = 0
    for name, tolerance in expected.tolerances.items():
        output = outputs[name]
        same = output.numel() - int((bits(output) != bits(tolerance.reference)).count_nonzero())
        elements, identical = elements + output.numel(), identical + same
        error = tolerance.error if same == output.numel() else largest(tolerance.errors(output))
        allowed = tolerance.limit if tolerance.scale is not None else 0.0
        if error > allowed:
            error = largest(tolerance.errors_near_overflow(output))
            is_gross = error > _GROSS * allowed > 0 and output.numel() >= _GROSS_ELEMENTS
            if math.isfinite(error) and not is_gross:
                references.try_alternative_references(expected)
                allowed = max(allowed, tolerance.wider_limit)
                error = largest(tolerance.errors_near_overflow(output))
        if error > allowed:
            kind, detail = _worst_element(name, output, tolerance, error, allowed)
            return CaseResult(case, "failed", kind, detail, name, error, allowed)
        if allowed and error / allowed > nearest:
            nearest = error / allowed
            result = replace(result, output=name, error=error, allowed=allowed)
    return replace(result, elements=elements, identical=identical)


def wrong_elements(output: Tensor, tolerance: Tolerance, allowed: float) -> Tensor:
    return ~(tolerance.errors_near_overflow(output).abs() <= allowed)


def index_of(flat: int, shape: torch.Size) -> list[int]:
    return [*map(int, np.unravel_index(flat, shape))]  # torch's takes a second to import SymPy.


def _worst_element(
    name: str, output: Tensor, tolerance: Tolerance, error: float, allowed: float
) -> tuple[str, str]:
    sizes = tolerance.errors_near_overflow(output).abs().nan_to_num(math.inf, math.inf)
    flat = int(sizes.argmax())
    got, fp64 = (t.flatten()[flat].item() for t in (as_rows(output), tolerance.fp64))
    count = f"mismatched elements: {int((sizes > allowed).sum()):,} of {output.numel():,}"
    where = f"{name}{index_of(flat, output.shape) or ''}"
    if tolerance.scale is None:
        return "wrong_values", f"{where} is {got}, not {fp64}; {count}"
    said = f"{where} is {got:.7g}, not {fp64:.7g}"
    if math.isfinite(error):
        return (
            "wrong_values",
            f"{said}: normalized error {rounded(error)}, tolerance {rounded(allowed)}; {count}",
        )
    return "not_finite" if math.isfinite(fp64) else "lost_nan", f"{said}; {count}"
