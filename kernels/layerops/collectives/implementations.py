"""The all-reduce's implementations. All ranks must run the same one, so on one host they check."""

from torch import Tensor
from torch.distributed import ProcessGroup

from layerops.collectives import backend, cpu, gpu, sums
from layerops.collectives.entry import NAME
from layerops.collectives.shared import OUT_OF_STEP, SharedMemory, of_group
from layerops.dispatch import scope
from layerops.dispatch.implementation import DTYPES, Args, Implementation, UserKernel, select
from layerops.memory import is_readable, materialized, require_storage
from layerops.spec import FLOATS

_MOST_ONE_SHOT_BYTES = 8 * 1024  # That a rank reads from all the others.
# A rank's header holds its number of elements, then a byte for its dtype and one for its choice.
_BY_NAME = 128
_DTYPES = sorted(DTYPES, key=str)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES, 1)}


class _SharedMemoryKernel(Implementation):
    def unsupported_reason(self, args: Args) -> str | None:
        x, group = args
        if x.is_cpu and x.dtype in self.dtypes:
            return None if of_group(group) else "the group's ranks do not share memory"
        return super().unsupported_reason(args)


def _is_contiguous(x: Tensor, group: ProcessGroup) -> bool:
    return x.numel() > 0 and x.is_contiguous()


def _is_short(x: Tensor, group: ProcessGroup) -> bool:
    return (group.size() - 1) * x.nbytes < _MOST_ONE_SHOT_BYTES and _is_contiguous(x, group)


_REFERENCE = Implementation(NAME, "reference", backend.reference)
_BACKEND = Implementation(NAME, "backend", backend.backend)
_BY_PRIORITY = (
    _SharedMemoryKernel(NAME, "one_shot", cpu.one_shot, "cpu", sums.DTYPES, _is_short),
    _SharedMemoryKernel(NAME, "two_shot", cpu.two_shot, "cpu", sums.DTYPES, _is_contiguous),
    _BACKEND,
    _REFERENCE,
    Implementation(NAME, "symmetric", gpu.symmetric, "cuda", FLOATS),
)
IMPLEMENTATIONS = {each.name: each for each in (_REFERENCE, _BACKEND, *_BY_PRIORITY)}


def require(name: str) -> None:
    if name not in IMPLEMENTATIONS:
        known = ", ".join(IMPLEMENTATIONS)
        raise ValueError(f"{NAME} has no implementation {name!r}; it has {known}")


def _ranks_agree(shared: SharedMemory, x: Tensor, choice: int) -> bool:
    """They may not, since one rank's tensor may be contiguous where another's is not."""
    headers = shared.exchange(x.numel() << 16 | _DTYPE_CODES[x.dtype] << 8 | choice)
    if headers is None:
        return True
    if not all(headers):
        raise shared.abort(OUT_OF_STEP)
    if len({each >> 8 for each in headers}) > 1:
        given = (f"{each >> 16:,} of {_DTYPES[(each >> 8 & 255) - 1]}" for each in headers)
        raise ValueError(f"the ranks' tensors differ; in rank order, they have {'; '.join(given)}")
    if any(each & _BY_NAME for each in headers):
        raise ValueError(f"the ranks differ in layerops.use({NAME}=...); all must choose alike")
    return False


def run(x: Tensor, group: ProcessGroup | None) -> Tensor:
    """On a plain tensor, outside autograd."""
    group = backend.resolve(group)
    if not is_readable(x):
        require_storage("x", x)
        if not is_readable(x := materialized(x)):
            raise TypeError("x must be a dense tensor, not one that wraps another")
    args, choice = (x, group), scope.current.get().choices.get(NAME)
    if callable(choice):
        chosen = select((UserKernel(NAME, choice, lambda args: None), *_BY_PRIORITY), args)
    else:
        chosen = select(_BY_PRIORITY, args, choice)
    if not isinstance(chosen, UserKernel) and x.is_cpu and (shared := of_group(group)):
        code = _BY_PRIORITY.index(chosen) + _BY_NAME * isinstance(choice, str)
        chosen = chosen if _ranks_agree(shared, x, code) else _BACKEND
    return chosen.run(args)
