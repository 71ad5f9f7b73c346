"""A Triton driver with no GPU. Triton compiles as usual; a launch goes to the emulator."""

import contextlib
import copy
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import OutOfResources

from layerops.gpu.launching import forget_launches
from workbench.core.chips import Chip, CompiledKernel
from workbench.core.errors import CouldNotRun, KernelFault
from workbench.fakegpu.accelerator import answering
from workbench.fakegpu.context import Context
from workbench.fakegpu.triton import frontend, resources
from workbench.fakegpu.triton.launch import Launch
from workbench.fakegpu.triton.lowering import Lowering

_THREADS, _REGISTERS = 1024, 65_536  # The most for one program.
_MOST_IR_CHARACTERS = 300_000

Grid = tuple[int, int, int]


class Compiled(NamedTuple):
    """What the emulator needs of a kernel."""

    source: Any
    backend: Any
    options: Any


def before_real_launches(watch: Callable[[Compiled, Grid, Sequence[Any]], None]) -> None:
    """Shows each launch on a real GPU, and its arguments, to `watch`."""
    real = triton.runtime.driver.active

    class Watched(real.launcher_cls):  # type: ignore[name-defined]
        def __init__(self, source: Any, metadata: Any) -> None:
            super().__init__(source, metadata)
            backend = triton.compiler.make_backend(metadata.target)
            self.compiled = Compiled(source, backend, backend.parse_options(metadata._asdict()))

        def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
            watch(self.compiled, (x, y, z), rest[-len(self.compiled.source.signature) :])
            super().__call__(x, y, z, *rest)

    real.launcher_cls = Watched


class Driver:
    def __init__(self, context: Context, chip: Chip, still_working: Callable[[], None]) -> None:
        self.context, self.chip, self.still_working = context, chip, still_working
        major, minor = chip.capability
        if chip.family == "cuda":
            self.target = GPUTarget("cuda", 10 * major + minor, chip.warp_size)
        else:
            self.target = GPUTarget("hip", chip.name, chip.warp_size)
        self.backend = triton.compiler.make_backend(self.target)
        self.get_current_target = answering(self.target)
        self.get_current_device = self.get_current_stream = answering(0)
        self.get_active_torch_device = answering(torch.device("cuda", 0))
        self.get_device_interface = answering(torch.cuda)
        self.get_device_capability = answering(chip.capability)
        self.utils = SimpleNamespace(
            get_device_properties=answering(self._properties()),
            load_binary=self._load_binary,
            unload_module=answering(None),
        )
        self._compiled: dict[Any, Any] = {}
        self._usage: dict[bytes, tuple[int, int]] = {}
        self._real_compile, self._real_tuned_run = triton.compiler.compile, Autotuner.run
        self.launches = Counter[str]()  # Those with at least one program, by the kernel's name.
        self._unfit: list[tuple[Any, BaseException]] = []  # With the function that did not fit.
        triton.compiler.compile = self._compile
        Autotuner.run = context.errors.keeping(
            lambda tuner, *args, **kwargs: self._run_tuned(tuner, args, kwargs)
        )
        Heuristics.run = context.errors.keeping(Heuristics.run)
        self._watch(triton.JITFunction, "run", lambda function: function)
        self._watch(triton.compiler.CompiledKernel, "_init_handles", lambda kernel: kernel.src.fn)
        triton.runtime.driver.set_active(self)
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # The emulator never fuses.

    def _watch(self, owner: type, name: str, function_of: Callable[[Any], Any]) -> None:
        """Keeps the errors of a method that compiles, loads or launches a kernel."""
        method = self.context.errors.keeping(getattr(owner, name))

        @wraps(method)
        def watched(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return method(subject, *args, **kwargs)
            except (OutOfResources, _Unfit) as error:
                self._unfit.append((function_of(subject), error))
                raise

        setattr(owner, name, watched)

    def _excuse_unfit(self, function: Any) -> None:
        """Whoever tries configurations until one fits does what an autotuner does."""
        for error in (error for unfit, error in self._unfit if unfit is function):
            self.context.errors.excuse(error)
            self.context.listener.note(
                f"A configuration of {function.__name__} was dropped for another: {_why(error)}."
            )

    def forget_unfit(self) -> None:
        self._unfit.clear()

    def _properties(self) -> dict[str, int]:
        return {
            "max_shared_mem": self.chip.shared_bytes,
            "max_num_regs": _REGISTERS,
            "multiprocessor_count": self.chip.multiprocessors,
            "warpSize": self.chip.warp_size,
            "max_threads_per_sm": 2048,
        }

    def get_benchmarker(self) -> Any:
        reason = f"it times a kernel, and {self.context.name} has no timings"
        self.context.errors.throw(CouldNotRun(reason))

    def forget_kernels(self) -> None:
        for kernel in self._compiled.values():
            kernel.src.fn.device_caches.clear()
        self._compiled.clear()
        self._usage.clear()
        forget_launches()

    def _compile(self, source: Any, target: Any = None, options: Any = None) -> Any:
        """Variants that differ only in alignment share one compilation, unless exhaustive."""
        alignment = str(source.attrs) if self.context.exhaustive else ""
        key = (id(source.fn), str(source.signature), str(source.constants), str(options), alignment)
        if key not in self._compiled:
            with self._debuggable(), _as_compile_error(source.fn):
                kernel = self._real_compile(source, target, options)
            source.options = self.backend.parse_options(options)
            is_amd = self.chip.family == "rocm"
            assembly = kernel.asm["amdgcn" if is_amd else "ptx"]
            source.lowering = Lowering.of(is_amd, source.options, assembly)
            self._record(kernel)
            self._compiled[key] = kernel
        return self._compiled[key]

    @contextlib.contextmanager
    def _debuggable(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.context.debugging:  # In a cache apart: a later check must not find it compiled.
                stack.enter_context(frontend.compiling_without_debug_calls())
                stack.enter_context(triton.knobs.cache.scope())
                triton.knobs.cache.dir = stack.enter_context(tempfile.TemporaryDirectory())
            yield

    def _record(self, kernel: Any) -> None:
        assembly, source = kernel.asm, kernel.src
        if "cubin" in assembly:
            registers, spilled = resources.of_cubin(assembly["cubin"])
        else:
            registers, spilled = resources.of_amdgcn(assembly["amdgcn"])
        self._usage[kernel.kernel] = registers, spilled
        names = source.fn.arg_names
        pointers = [kind for kind in source.signature.values() if str(kind).startswith("*")]
        constants = (f"{names[path[0]]}={value}" for path, value in source.constants.items())
        is_first = all(each.name != kernel.name for each in self._compiled.values())
        stages = ("ttir", "ttgir", "ptx", "amdgcn") if is_first else ()
        self.context.listener.on_compiled(
            CompiledKernel(
                kernel.name,
                " ".join([*(kind[1:] for kind in pointers[:1]), *constants]),
                registers,
                spilled,
                kernel.metadata.shared,
                kernel.metadata.num_warps,
                {name: assembly[name][:_MOST_IR_CHARACTERS] for name in stages if name in assembly},
            )
        )

    def _load_binary(self, name: str, binary: bytes, *_: Any) -> tuple[Any, ...]:
        registers, spilled = self._usage[binary]
        return name, name, registers, spilled // 4, _THREADS

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        @self.context.errors.keeping
        def launcher(x: int, y: int, z: int, *rest: Any) -> None:
            self._excuse_unfit(source.fn)
            grid = (x.__index__(), y.__index__(), z.__index__())
            if not all(0 <= size <= most for size, most in zip(grid, self.chip.grid)):
                what = f"the grid {grid} of {metadata.name} is over the limit of {self.chip.grid}"
                raise KernelFault("grid_too_large", what)
            values = rest[-len(source.signature) :]
            with torch._C.DisableTorchFunction():
                launch = Launch(self.context, grid, self.still_working, source.lowering)
                frontend.emulate(launch, source, self.backend, source.options, values)
            self.launches[metadata.name] += all(grid)

        return launcher

    def _run_tuned(self, tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """With no timings, the case says which configuration runs; the next, if it does not fit."""
        if len(tuner.configs) == 1:
            return self._real_tuned_run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args))
        named = tuner.nargs | kwargs
        configs = tuner.prune_configs(kwargs)
        self.context.config_count = max(self.context.config_count, len(configs))
        key = str(
            [named.get(k) for k in tuner.keys] + [getattr(v, "dtype", 0) for v in named.values()]
        )
        for step in range(len(configs)):
            single = copy.copy(tuner)
            config = tuner.best_config = configs[(self.context.config + step) % len(configs)]
            single.configs = [config]
            try:
                if key not in tuner.cache and len(configs) > 1:
                    self._run_as_tuning_does(single, named | config.all_kwargs(), args, kwargs)
                result = self._real_tuned_run(single, *args, **kwargs)
                tuner.cache[key] = config
                return result
            except (OutOfResources, _Unfit) as error:
                if step == len(configs) - 1:
                    raise
                self.context.errors.excuse(error)

    def _run_as_tuning_does(self, single: Any, named: Any, args: Any, kwargs: Any) -> None:
        """Tuning runs the kernel many times on the real arguments, which breaks an accumulator."""
        single.pre_hook(named)
        try:
            self._real_tuned_run(single, *args, **kwargs)
        finally:
            single.post_hook(named, exception=None)
        single.pre_hook(named, reset_only=True)


class _Unfit(KernelFault):
    """A compile error for which an autotuner drops the configuration."""


@contextlib.contextmanager
def _as_compile_error(function: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CouldNotRun(f"Triton's compiler cannot run here: {error}") from None
    except Exception as error:
        causes = [error]
        while isinstance(causes[-1].__cause__, Exception):
            causes.append(causes[-1].__cause__)
        located = [cause for cause in causes if isinstance(cause, CompilationError)]
        message = getattr(causes[-1], "error_message", None) or str(causes[-1])[:2000]
        where = ""
        if located and (line := getattr(located[0].node, "lineno", None)):
            text = function.src.splitlines()[line - 1].strip()
            line += frontend.line_before(function)
            where = f"\nat {function.fn.__code__.co_filename}, line {line}\n    {text}"
        is_unfit = any(
            type(c).__name__ in ("CompileTimeAssertionFailure", "PTXASError") for c in causes
        )
        fault = _Unfit if is_unfit else KernelFault
        raise fault(
            "compile_error", f"{function.__name__} does not compile: {message}{where}"
        ) from None


def _why(error: Any) -> str:
    if isinstance(error, OutOfResources):
        return f"it needs {error.required:,} of {error.name}, and the chip has {error.limit:,}"
    return str(error).partition("\n")[0]


def refuse_if_out_of_resources(error: Exception) -> None:
    if isinstance(error, OutOfResources):
        message = f"a kernel does not fit: {_why(error)}; use smaller blocks or fewer stages"
        raise KernelFault("out_of_resources", message) from None
