"""Whether results repeat, and whether a row's bits depend on its batch. Neither is a fault."""

import contextlib
from collections.abc import Iterator, Sequence

from workbench.cases.layouts import CannotAllocate, same_bits
from workbench.core.case import Case
from workbench.jobs.check.case_runner import CaseRunner
from workbench.numerics.reference_cache import Rejected

_BATCH = 67  # No other size is likely to equal it, so it marks the batched tensors.
_PARTS = (1, 4)
_MOST_ELEMENTS = 700_000


def _probes(runner: CaseRunner, dtypes: Sequence[str]) -> Iterator[Case]:
    """Kernels split long rows by how many there are, so one probe has each size long."""
    problem = runner.problem
    usual = problem.usual.changed(**dict.fromkeys(problem.batch_dims, _BATCH))
    yield from (usual.changed(dtype=dtype) for dtype in dtypes)
    for name, dim in problem.dims.items():
        longer = [usual.changed(dtype=dtypes[0], **{name: edge}) for edge in dim.edge_cases]
        fitting = [c for c in longer if problem.size(c) <= _MOST_ELEMENTS and problem.allows(c)]
        if fitting and not dim.is_batch and fitting[-1][name] > dim.default:
            yield fitting[-1]


def consistency(runner: CaseRunner, dtypes: Sequence[str]) -> tuple[bool | None, bool | None]:
    """(repeats, batch invariant), each None if it could not be tried."""
    repeats, invariant = list[bool](), list[bool]()
    for case in _probes(runner, dtypes):
        with contextlib.suppress(Rejected, CannotAllocate):
            inputs = runner.references.of(case).inputs
            if not (whole := runner.outputs_for(case, inputs)):
                continue
            again = runner.outputs_for(case, inputs) or {}
            repeats += [name in again and same_bits(whole[name], again[name]) for name in whole]
            batched = {n: t for n, t in inputs.tensors().items() if t.shape[:1] == (_BATCH,)}
            for rows in _PARTS if batched else ():
                fewer = case.changed(**dict.fromkeys(runner.problem.batch_dims, rows))
                part = runner.outputs_for(
                    fewer, inputs.replaced({n: t[-rows:] for n, t in batched.items()})
                )
                invariant += [
                    same_bits(output, whole[name][-rows:])
                    for name, output in (part or {}).items()
                    if name in whole and whole[name].shape[:1] == (_BATCH,)
                ]
    return all(repeats) if repeats else None, all(invariant) if invariant else None
