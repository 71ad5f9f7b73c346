"""Other ways that production calls a kernel, in which one that is right in eager mode can fail."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from layerops.dispatch.inductor import copy_function
from workbench.cases.problem import Function
from workbench.core.errors import Declined, KernelFault
from workbench.core.tracebacks import describe, headline
from workbench.devices.cuda_graph import captured
from workbench.numerics.arithmetic import Mode

_OPCHECKS = {
    "test_schema": ("wrong_schema", "the schema of {} is wrong about what it writes or aliases"),
    "test_faketensor": ("wrong_fake", "the fake function of {} is missing, or disagrees with it"),
}


def _copied(values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)


class _RegisteredOps(Mode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in ("aten", "prims", "prim", "profiler") and func not in self.calls:
            self.calls[func] = _copied((args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def _opcheck(function: Function, *args: Any, **kwargs: Any) -> Any:
    with _RegisteredOps() as registered:
        result = function(*args, **kwargs)
    for op, arguments in registered.calls.items():
        for test, (kind, words) in _OPCHECKS.items():
            outcome = torch.library.opcheck(op, *arguments, test_utils=test, raise_exception=False)
            if isinstance(error := outcome[test], Exception):
                raise KernelFault(kind, f"{words.format(op)}: {headline(error)}")
    return result


def _compiled(function: Function, *args: Any, **kwargs: Any) -> Any:
    whole = copy_function(lambda *args, **kwargs: function(*args, **kwargs))
    try:
        return torch.compile(whole, fullgraph=True)(*args, **kwargs)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise KernelFault("does_not_compile", f"with fullgraph=True, {describe(error)}") from None


def _exported(function: Function, *args: Any, **kwargs: Any) -> Any:
    class Wrapper(torch.nn.Module):
        def forward(self, args: Any, kwargs: Any) -> Any:
            return function(*args, **kwargs)

    try:
        program = torch.export.export(Wrapper(), _copied((args, kwargs)))
    except Exception as error:
        raise KernelFault("does_not_export", describe(error)) from None
    return program.module()(args, kwargs)


def _on_a_side_stream(function: Function, *args: Any, **kwargs: Any) -> Any:
    """The inputs are filled in late, so a kernel on the default stream reads NaN."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    kept = _copied(floats)
    for tensor in floats:
        tensor.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for tensor, values in zip(floats, kept):
            tensor.copy_(values)
        result = function(*args, **kwargs)
    torch.cuda.synchronize()
    return result


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _replayed(function: Function, *args: Any, **kwargs: Any) -> Any:
    warm_args, warm_kwargs = _copied((args, kwargs))
    function(*warm_args, **warm_kwargs)  # Compiling and tuning cannot be captured.
    try:
        graph, result = captured(lambda: function(*args, **kwargs))
    except RuntimeError as error:
        raise Declined(f"it cannot be captured in a CUDA graph ({headline(error)})") from None
    given = {_storage_of(arg) for arg in tree_leaves((args, kwargs)) if isinstance(arg, Tensor)}
    for tensor in tree_leaves(result):  # Whatever ran outside the graph must not count.
        if isinstance(tensor, Tensor) and _storage_of(tensor) not in given:
            tensor.zero_()
    graph.replay()
    return _copied(result)


# By `Case.mode`.
CALLERS: dict[str, Function] = {
    "opcheck": _opcheck,
    "compiled": _compiled,
    "exported": _exported,
    "stream": _on_a_side_stream,
    "graph": _replayed,
}
