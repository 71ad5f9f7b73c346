"""AWQ on the CPU, straight from the checkpoint's layout."""

from collections import namedtuple
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import register_jitable
from torch import Tensor

from layerops.cpu.gemm import add_weighted_rows
from layerops.cpu.jit import Variants, compile_entry, inlined, variant
from layerops.cpu.outputs import with_width
from layerops.cpu.pointers import LINE, copy_bytes, lowered, pointer, prefetch, read, stack_space
from layerops.cpu.tensors import INT32, geometry_of, is_contiguous, rows_of, size_of, stride_of
from layerops.cpu.threads import for_rows, prepare_output
from layerops.cpu.vectors import FLOAT32, INT8, ITEMSIZES, LANES, load, shuffle, splat, store
from layerops.ops.awq.spec import NIBBLE_OF_COLUMN

Weight = namedtuple(
    "Weight",
    "words words_stride scales scales_stride zeros zeros_stride inputs outputs group format",
)
_WEIGHT = types.NamedUniTuple(int64, len(Weight._fields), Weight)
_DEQUANTIZE_ARGUMENTS = types.Tuple((_WEIGHT, int64))
_GEMM_ARGUMENTS = types.Tuple((_WEIGHT, *[int64] * 4))
# A pass takes a few rows of the weight along a strip of columns, whose sums stay in the cache.
_DEPTH, _STRIP, _ROW_BLOCK = LANES, 2048, 4
_SUMS_BYTES, _FACTORS_BYTES = 4 * _ROW_BLOCK * _STRIP, 4 * _ROW_BLOCK * _DEPTH
_PANEL = 2 * LINE  # The columns in one cache line of the weight.
_AHEAD = 2 * _PANEL
_LEVELS_BYTES, _SPARE_BYTES = _DEPTH * _PANEL, (_DEPTH + 1) * LINE


@register_jitable
def _weight_of(qweight_id: int, scales_id: int, qzeros_id: int) -> Weight:
    """All zeros unless the three agree, and their rows are contiguous."""
    refused = Weight(0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
    words, scales, zeros = geometry_of(qweight_id), rows_of(scales_id), geometry_of(qzeros_id)
    for each in (words, zeros):
        if not each.address or each.rank != 2 or each.format != INT32 or scales.rank != 2:
            return refused
        if stride_of(each, 1) != 4 or 8 * size_of(each, 1) != scales.width:
            return refused
    inputs = size_of(words, 0)
    if size_of(zeros, 0) != scales.height or inputs % scales.height or not inputs:
        return refused
    return Weight(
        words.address,
        stride_of(words, 0),
        scales.address,
        scales.stride,
        zeros.address,
        stride_of(zeros, 0),
        inputs,
        scales.width,
        inputs // scales.height,
        scales.format,
    )


@lowered(types.void, *[int64] * 5)
def _subtract_zeros(
    builder: Any, target: Any, words: Any, stride: Any, depth: Any, zeros: Any
) -> None:
    """For one line of each of `depth` rows, q - zero as int8, in the order of the columns."""
    size = 32  # Bytes at a time. Nibble n of a word is in byte n // 2, of the high ones if odd.
    kind = ir.VectorType(cgutils.int8_t, size)
    order = [at + n // 2 + size * (n % 2) for at in range(0, size, 4) for n in NIBBLE_OF_COLUMN]

    def nibbles(address: Any, at: int) -> list[Any]:
        both = builder.load(pointer(builder, address, kind, at), align=1)
        return [builder.and_(both, kind(15)), builder.lshr(both, kind(4))]

    offsets = {at: nibbles(zeros, at) for at in range(0, LINE, size)}
    with cgutils.for_range(builder, depth) as loop:
        source = builder.add(words, builder.mul(loop.index, stride))
        row = builder.add(target, builder.mul(loop.index, cgutils.intp_t(_PANEL)))
        for at, offset in offsets.items():
            low, high = map(builder.sub, nibbles(source, at), offset)
            levels = shuffle(builder, low, high, order)
            builder.store(levels, pointer(builder, row, levels.type, 2 * at), align=1)


@register_jitable
def _unpack_panel(levels: int, w: Weight, k: int, depth: int, at: int) -> None:
    """Of `depth` rows of one group."""
    words, stride = w.words + k * w.words_stride + at // 2, w.words_stride
    zeros = w.zeros + k // w.group * w.zeros_stride + at // 2
    size = (w.outputs - at) // 2
    if size < LINE:  # A part of a line is copied, to stay in bounds.
        spare = stack_space(_SPARE_BYTES)
        for row in range(depth + 1):
            copy_bytes(spare + row * LINE, words + row * stride if row < depth else zeros, size)
        words, stride, zeros = spare, LINE, spare + depth * LINE
    _subtract_zeros(levels, words, stride, depth, zeros)


def _define_dequantize(X: int, _: int) -> Callable[[int, int, int], None]:
    itemsize = ITEMSIZES[X]

    def dequantize_rows(first: int, end: int, arguments: int) -> None:
        w, out = read(arguments, _DEQUANTIZE_ARGUMENTS)
        levels = stack_space(_PANEL)
        for k in range(first, end):
            target = out + k * w.outputs * itemsize
            scales = w.scales + k // w.group * w.scales_stride
            for at in range(0, w.outputs, LANES):
                if at % _PANEL == 0:
                    _unpack_panel(levels, w, k, 1, at)
                level, rest = load(INT8, X, levels, at % _PANEL, None), w.outputs - at
                if rest < LANES:
                    store(X, target, at, rest, level * load(X, X, scales, at, rest))
                else:
                    store(X, target, at, None, level * load(X, X, scales, at, None))

    return dequantize_rows


@inlined
def _add_pass(X: int, sums: int, x: Any, w: Weight, k: int, depth: int, strip: Any) -> None:
    start, stop = strip
    levels, scales = stack_space(_LEVELS_BYTES), w.scales + k // w.group * w.scales_stride
    for panel in range(start, stop, _PANEL):
        _unpack_panel(levels, w, k, depth, panel)
        # So many rows at once are more than the hardware follows by itself.
        is_near_end = panel + _AHEAD >= stop
        row, column = (
            (k + depth, panel + _AHEAD - stop + start) if is_near_end else (k, panel + _AHEAD)
        )
        for at in range(panel, min(panel + _PANEL, stop), LANES):
            for each in range((at - panel) // LANES, depth, _PANEL // LANES):
                prefetch(w.words + (row + each) * w.words_stride + column // 2)
            if stop - at < LANES:
                scale = load(X, FLOAT32, scales, at, stop - at)
            else:
                scale = load(X, FLOAT32, scales, at, None)
            target = (sums + 4 * (at - start), 4 * _STRIP)
            add_weighted_rows(INT8, target, x, (levels + at - panel, _PANEL, depth), LANES, scale)


def _define_gemm(X: int, _: int) -> Callable[[int, int, int], None]:
    itemsize = ITEMSIZES[X]

    def multiply_panels(first: int, end: int, arguments: int) -> None:
        w, out, x, x_stride, rows = read(arguments, _GEMM_ARGUMENTS)
        sums, factors = stack_space(_SUMS_BYTES), stack_space(_FACTORS_BYTES)
        last = min(end * _PANEL, w.outputs)
        for start in range(first * _PANEL, last, _STRIP):
            stop = min(start + _STRIP, last)
            for top in range(0, rows, _ROW_BLOCK):
                height, k = min(_ROW_BLOCK, rows - top), 0
                for row in range(height):
                    for at in range(0, stop - start, LANES):
                        store(FLOAT32, sums, row * _STRIP + at, None, splat(0))
                while k < w.inputs:
                    depth = min(_DEPTH, w.group - k % w.group)
                    for row in range(height):
                        part = load(X, FLOAT32, x + (top + row) * x_stride, k, depth)
                        store(FLOAT32, factors, row * _DEPTH, None, part)
                    _add_pass(X, sums, (factors, 4 * _DEPTH, height), w, k, depth, (start, stop))
                    k += depth
                for row in range(height):
                    target = out + (top + row) * w.outputs * itemsize
                    for at in range(start, stop, LANES):
                        value = load(FLOAT32, X, sums, row * _STRIP + at - start, None)
                        store(X, target, at, min(LANES, stop - at), value)

    return multiply_panels


@compile_entry
def _launch(table: int, out_id: int, x_id: int, qweight: int, scales: int, qzeros: int) -> bool:
    """Without `x_id`, it dequantises."""
    out, w = rows_of(out_id), _weight_of(qweight, scales, qzeros)
    kernel = variant(table, w.format, w.format)
    if not (kernel and w.words and is_contiguous(out)):
        return False
    if not x_id:
        prepare_output(out.address, out.height * out.stride)
        for_rows(kernel, w.inputs, w.outputs, (w, out.address))
        return True
    x = rows_of(x_id)
    if x.format != w.format or x.width != w.inputs:
        return False
    arguments = (w, out.address, x.address, x.stride, x.height)
    panels = (w.outputs + _PANEL - 1) // _PANEL
    for_rows(kernel, panels, _PANEL * w.inputs * x.height // 2, arguments)
    return True


_DEQUANTIZE, _GEMM = Variants("awq", _define_dequantize), Variants("awq", _define_gemm)


def try_awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor | None:
    out = scales.new_empty_strided(*with_width(qweight.shape, scales.shape, 1, 1))
    parts = qweight._cdata, scales._cdata, qzeros._cdata
    return out if _launch(_DEQUANTIZE.table, out._cdata, 0, *parts) else None


def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    if qweight.numel() == 0:
        return scales.new_empty(len(qweight), scales.shape[1])
    return _DEQUANTIZE.run(try_awq_dequantize, scales, scales, qweight, scales, qzeros)


def try_awq_gemm(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor | None:
    out = x.new_empty_strided(*with_width(x.shape, scales.shape, 1, 1))
    parts = qweight._cdata, scales._cdata, qzeros._cdata
    return out if _launch(_GEMM.table, out._cdata, x._cdata, *parts) else None


def awq_gemm(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    if x.numel() == 0 or qweight.numel() == 0:
        return x.new_zeros(*x.shape[:-1], scales.shape[1])
    return _GEMM.run(try_awq_gemm, x, x, x, qweight, scales, qzeros)
