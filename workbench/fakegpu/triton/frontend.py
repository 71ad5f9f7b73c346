"""Runs a kernel by Triton's own front end, so every type and promotion is the compiler's.

Its code generator walks the source as it does to compile it, but over a builder that computes.
Control flow is taken instead of recorded. All our use of the front end's private parts is here.
"""

import ast
import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.compiler.code_generator import CodeGenerator
from triton.language.semantic import TritonSemantic

from workbench.core.errors import KernelFault
from workbench.core.tracebacks import headline
from workbench.fakegpu.device_mode import is_on_host
from workbench.fakegpu.triton import debugger, reductions
from workbench.fakegpu.triton.arithmetic import constant
from workbench.fakegpu.triton.builder import Builder
from workbench.fakegpu.triton.launch import Launch
from workbench.fakegpu.triton.values import Value

_MOST_IDLE_TURNS = 300  # Of a loop that polls memory which nothing changes.


class _Returned(BaseException):
    def __init__(self, value: Any) -> None:
        self.value = value


class _Semantic(TritonSemantic):
    def _combiner(self, fill_region: Callable[[Any], None]) -> reductions.Combine:
        def combine(operands: list[Value]) -> Sequence[Value]:
            builder, results = self.builder, list[Value]()
            block = SimpleNamespace(arg=operands.__getitem__)
            builder.create_block_with_parent = lambda *_: block
            builder.create_reduce_ret = builder.create_scan_ret = lambda *found: results.extend(
                found
            )
            builder.launch.is_combining = True
            fill_region(SimpleNamespace(get_region=lambda index: None))
            builder.launch.is_combining = False
            return results

        return combine

    def reduction(
        self, inputs: Sequence[Any], axis: int | None, fill_region: Any
    ) -> tuple[Any, ...]:
        if axis is None:
            inputs, axis = [self.reshape(t, [t.numel.value], True) for t in inputs], 0
        results = reductions.reduce([t.handle for t in inputs], axis, self._combiner(fill_region))
        return tuple(
            self.wrap_tensor(r, t.type.scalar, list(r.shape)) for r, t in zip(results, inputs)
        )

    def associative_scan(
        self, inputs: Sequence[Any], axis: int, fill_region: Any, reverse: bool
    ) -> tuple[Any, ...]:
        handles, combine = [t.handle for t in inputs], self._combiner(fill_region)
        results = reductions.scan(handles, axis % len(handles[0].shape), combine, reverse)
        return tuple(tl.tensor(result, t.type) for result, t in zip(results, inputs))

    def binary_op_sanitize_overflow_impl(self, *args: Any) -> None:
        if self.builder.options.debug:  # Otherwise its assertion is dropped, after all the work.
            super().binary_op_sanitize_overflow_impl(*args)

    def _hint(self, value: Any, numbers: Any) -> Any:
        return value

    multiple_of = max_contiguous = max_constancy = _hint


@cache
def _context() -> Any:
    context = ir.context()
    ir.load_dialects(context)
    return context


def line_before(function: Any) -> int:
    """The number of the line before `def`, from which the kernel's syntax tree counts."""
    decorators = len(function.raw_src) - len(function.src.splitlines())
    return function.starting_line_number + decorators - 1


def _as_triton(value: Any) -> Any:
    if isinstance(value, tuple):
        return tl.tuple([_as_triton(item) for item in value])
    return value if isinstance(value, tl.core.base_value) else tl.constexpr(value)


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


class _Walker(CodeGenerator):
    """One call of one `@triton.jit` function."""

    body: list[ast.stmt]
    is_stepping = False
    builtin_namespace = CodeGenerator.builtin_namespace | {"breakpoint": breakpoint}

    @classmethod
    def of(cls, function: Any, builder: Builder, semantic: _Semantic) -> "_Walker":
        if "_walker" not in vars(function):
            template = function._walker = cls(
                _context(),
                None,
                function.get_capture_scope(),
                function.__name__,
                function,
                options=builder.options,
                codegen_fns=builder.codegen_fns,
                module_map=builder.module_map,
                is_gluon=False,
                file_name=function.fn.__code__.co_filename,
            )
            template.body = function.parse().body[0].body
            template.begin_line = line_before(function)
        walker = copy.copy(function._walker)
        walker.builder, walker.semantic, walker.launch = builder, semantic, builder.launch
        walker.local_defs, walker.pending_annotations = {}, {}
        walker.dereference_name = walker._look_up
        return walker

    def run(self, arguments: Sequence[Any]) -> Any:
        self.lscope = dict(zip(self.jit_fn.arg_names, arguments))
        try:
            self.visit_compound_statement(self.body)
        except _Returned as returned:
            return returned.value
        finally:
            del self.dereference_name  # A cycle would keep the kernel's arrays alive.
        return None

    def _look_up(self, name: str) -> Any:
        for scope in (self.lscope, self.gscope):
            if name in scope:
                return scope[name]
        return self.builtin_namespace[name]

    def visit(self, node: ast.AST | None) -> Any:
        return None if node is None else ast.NodeVisitor.visit(self, node)

    def visit_compound_statement(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._reach(statement)
            if self.is_stepping:
                self._stop()
            self.visit(statement)

    def _reach(self, node: ast.stmt | ast.expr) -> None:
        self.launch.filename, self.launch.line = self.file_name, self.begin_line + node.lineno

    def _maybe_set_loc_to_name(self, value: Any, name: str) -> None:
        pass

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        """As Triton's, without its deep copy of the target at each turn of a loop."""
        assert isinstance(node.target, ast.Name)
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        self.visit(ast.Assign([node.target], value))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if isinstance(node.target, ast.Name) and self.visit(node.annotation) == tl.constexpr:
            self.lscope.pop(node.target.id, None)  # A loop's body defines it at every turn.
        return super().visit_AnnAssign(node)

    def visit_Return(self, node: ast.Return) -> None:
        raise _Returned(self.visit(node.value))

    def _holds(self, condition: Any) -> bool:
        condition = getattr(condition, "condition", condition)
        if not isinstance(condition, tl.tensor):
            return bool(_unwrapped(condition))
        return self.launch.uniform(self.semantic.cast(condition, tl.int1).handle)

    def visit_If(self, node: ast.If) -> None:
        self.visit_compound_statement(
            node.body if self._holds(self.visit(node.test)) else node.orelse
        )

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.visit(node.test)
        is_dynamic = isinstance(condition, tl.tensor)
        if is_dynamic and self.launch.is_combining:
            return self.semantic.where(condition, self.visit(node.body), self.visit(node.orelse))
        chosen = self.visit(node.body if self._holds(condition) else node.orelse)
        return self.semantic.to_tensor(chosen) if is_dynamic else chosen

    def visit_While(self, node: ast.While) -> None:
        launch, idle = self.launch, 0
        while self._holds(self.visit(node.test)):
            changes = launch.changes
            self.visit_compound_statement(node.body)
            self._reach(node)
            is_polling = launch.is_synchronised or "volatile" in self.jit_fn.src
            idle = idle + 1 if is_polling and launch.changes == changes else 0
            if idle > _MOST_IDLE_TURNS and len(launch.programs) < np.prod(launch.grid):
                launch.cannot_emulate("a program that waits for one which starts after it")

    def visit_For(self, node: ast.For) -> None:
        assert isinstance(node.iter, ast.Call) and isinstance(node.target, ast.Name)
        kind = self.visit(node.iter.func)
        if kind == tl.static_range:
            return super().visit_For(node)
        given = [self.visit(arg) for arg in node.iter.args]
        loop = tl.range(*given, **dict(map(self.visit, node.iter.keywords)))
        bounds = [self.semantic.to_tensor(bound) for bound in (loop.start, loop.end, loop.step)]
        dtype = bounds[0].dtype
        for bound in bounds[1:]:
            dtype = self.semantic.integer_promote_impl(dtype, bound.dtype)
        start, end, step = (self.semantic.cast(bound, dtype).handle for bound in bounds)
        if not isinstance(loop.step, tl.constexpr | int) and (step.data <= 0).any():
            self.launch.fault(
                "bad_loop", "a loop's step must be above zero, unless it is a constant"
            )
        span = self.builder.create_sub(end, start)
        span.data = np.maximum(0, -((start.data.astype(np.int64) - end.data) // step.data))
        for turn in range(self.launch.uniform(span)):
            index = (start.data + np.int64(turn) * step.data).astype(start.data.dtype)
            self.set_value(node.target.id, tl.tensor(Value(index), dtype))
            self.visit_compound_statement(node.body)
            self.launch.still_working()

    def call_JitFunction(self, fn: Any, args: Any, kwargs: Any, caller_context: Any = None) -> Any:
        if kwargs or len(args) != len(fn.arg_names) or fn.fn.__code__.co_flags & inspect.CO_VARARGS:
            bound = fn.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = [bound.arguments[name] for name in fn.arg_names]
        where = self.launch.filename, self.launch.line
        result = _Walker.of(fn, self.builder, self.semantic).run([_as_triton(arg) for arg in args])
        self.launch.filename, self.launch.line = where
        return result

    def call_Function(self, node: ast.AST, fn: Any, args: list[Any], kws: dict[str, Any]) -> Any:
        if isinstance(node, ast.Call):
            self._reach(node)
        if fn is tl.device_print:
            return self._print(args)
        if fn is breakpoint:
            return self._stop() if self.launch.is_watched else None
        return super().call_Function(node, fn, args, kws)

    def visit_Call(self, node: ast.Call) -> Any:
        is_static = isinstance(node.func, ast.Attribute) and node.func.attr == "static_print"
        return None if is_static else super().visit_Call(node)  # The compiler has printed it.

    def visit_JoinedStr(self, node: ast.JoinedStr) -> str:
        parts = (
            part.value if isinstance(part, ast.FormattedValue) else part for part in node.values
        )
        return "".join(str(_shown(self.visit(part), 0)) for part in parts)

    def _print(self, args: list[Any]) -> None:
        for row in debugger.printing_rows(self.launch):
            program = self.launch.coordinates(int(self.launch.programs[row]))
            print(f"program {program}:", *(_shown(arg, row) for arg in args))

    def _stop(self) -> None:
        variables = {name: _shown(value, 0) for name, value in self.lscope.items()}
        self.is_stepping = debugger.stop(self.launch, variables)


def _shown(value: Any, row: int) -> Any:
    if isinstance(value, tl.tensor) and isinstance(value.handle, Value):
        return debugger.shown(value.handle, row, value.dtype.is_int_unsigned())
    return _unwrapped(value)


def _argument(name: str, kind: Any, value: Any, builder: Builder) -> Any:
    if isinstance(kind, tuple):
        items = [
            _argument(f"{name}[{at}]", *pair, builder) for at, pair in enumerate(zip(kind, value))
        ]
        return tl.tuple(
            items, tl.tuple_type([i.type for i in items], getattr(value, "_fields", None))
        )
    if kind == "constexpr":
        return _as_triton(value)
    dtype = tl.str_to_ty(kind, None)
    if kind.startswith("tensordesc"):
        base = _argument(name, f"*{dtype.block_type.element_ty.name}", value.base, builder)
        shape, strides = builder.integers(value.shape), builder.integers(value.strides)
        handle = builder.create_make_tensor_descriptor(
            base.handle, shape, strides, value.block_shape, True, value.padding
        )
        sizes = [tl.tensor(constant(np.dtype(np.int32), size), tl.int32) for size in value.shape]
        steps = [tl.tensor(stride, tl.int64) for stride in strides]
        return tl.tensor_descriptor(handle, sizes, steps, dtype.block_type)
    if not dtype.is_ptr():
        return tl.tensor(constant(dtype.to_ir(builder), value), dtype)
    tensor = getattr(value, "base", value)  # `triton.reinterpret` wraps one.
    if is_on_host(tensor):
        raise KernelFault("wrong_device", f"the kernel's argument {name} is a CPU tensor")
    pointee, region = dtype.element_ty.to_ir(builder), builder.memory.region(name, tensor)
    return tl.tensor(Value(np.array([region.start]), (), None, pointee, region), dtype)


def emulate(launch: Launch, source: Any, backend: Any, options: Any, values: Sequence[Any]) -> None:
    """Runs every program of a launch. `source` is the `ASTSource` that was compiled for it."""
    function = source.fn
    launch.filename, launch.line = function.fn.__code__.co_filename, function.starting_line_number
    launch.programs = np.zeros(1, int)
    if function.is_gluon():
        launch.cannot_emulate("Gluon")
    codegen = backend.get_codegen_implementation(options)
    builder = Builder(launch, options, codegen, backend.get_module_map())
    semantic = _Semantic(builder)
    try:
        with np.errstate(all="ignore"):
            arguments = [
                _argument(name, source.signature[name], value, builder)
                for name, value in zip(function.arg_names, values)
            ]
            launch.run(lambda: _Walker.of(function, builder, semantic).run(arguments))
    except Exception as error:  # The compiler took this kernel, so the gap is ours.
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        launch.cannot_emulate(f"this statement ({headline(error)})")


@contextlib.contextmanager
def compiling_without_debug_calls() -> Iterator[None]:
    """Python's `print` and `breakpoint()` do not compile, so the compiler is made to skip them."""
    names, static = CodeGenerator.builtin_namespace, CodeGenerator.statically_implemented_functions
    CodeGenerator.builtin_namespace = names | {"print": print, "breakpoint": breakpoint}
    skipped = dict.fromkeys((print, breakpoint), lambda generator, node: None)
    CodeGenerator.statically_implemented_functions = static | skipped
    try:
        yield
    finally:
        CodeGenerator.builtin_namespace = names
        CodeGenerator.statically_implemented_functions = static
