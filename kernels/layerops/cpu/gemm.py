"""Products of a few float32 rows with a matrix of any format: along its rows, or down them.

A tile of dot products stays in the machine's own registers, which are narrower than a `Vector`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from layerops.cpu.features import FEATURES, IS_X86
from layerops.cpu.jit import inlined
from layerops.cpu.pointers import LINE, emit_prefetch, lowered, pointer, read, stack_space
from layerops.cpu.vectors import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    ITEMSIZES,
    LANES,
    joined,
    load,
    shuffle,
    splat,
    store,
    vector,
)

_WIDTH = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4
_HAS_32_REGISTERS = _WIDTH == 16 or not IS_X86
_FLOATS = ir.VectorType(ir.FloatType(), _WIDTH)
_WORDS = ir.VectorType(ir.IntType(32), _WIDTH)
_TILE_ROWS, _TILE_COLUMNS = 4, 4
# Four rows of it fit the first cache. One length for all makes a sum the same in any batch.
_BLOCK = 1024
# A tile's columns lie this far apart, so that each is one long stream: memory serves those fastest.
_SPACING = LANES // _TILE_COLUMNS
# The next 32 rows are fetched while these are read, if both fit the second cache.
_FURTHEST_AHEAD = 2**18
VECTOR_BYTES = 4 * LANES
_SPARE_BYTES = _TILE_COLUMNS * VECTOR_BYTES


def _register(builder: Any, format: int, address: Any, lane: int) -> Any:
    """The lanes from `lane` on, of what `load(format, format, address)` would give."""
    if format == BFLOAT16:
        is_odd, word = divmod(lane, LANES // 2)
        words = builder.load(pointer(builder, address, _WORDS, 4 * word), align=1)
        bits = builder.and_(words, _WORDS(-0x10000)) if is_odd else builder.shl(words, _WORDS(16))
        return builder.bitcast(bits, _FLOATS)
    if format == FLOAT16:
        halves = pointer(builder, address, ir.VectorType(ir.HalfType(), _WIDTH), 2 * lane)
        return builder.fpext(builder.load(halves, align=1), _FLOATS)
    return builder.load(pointer(builder, address, _FLOATS, 4 * lane), align=1)


def _totals(builder: Any, registers: list[Any]) -> Any:
    """One lane for the sum of each register."""
    lanes = joined(builder, registers)
    while (count := lanes.type.count) > len(registers):
        lanes = builder.fadd(
            *(shuffle(builder, lanes, lanes, range(at, count, 2)) for at in (0, 1))
        )
    return lanes


def _emit_tile(builder: Any, format: int, sums: list[Any], left: Any, right: Any, how: Any) -> None:
    """sums[i][j] += left[i] · right[j], for lists of addresses."""
    steps, ahead = how
    step_bytes = LANES * ITEMSIZES[format]
    tile = [[cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in right] for _ in left]
    with cgutils.for_range(builder, steps) as loop:
        xs, ws = (
            [builder.add(row, builder.mul(loop.index, steps.type(size))) for row in rows]
            for rows, size in ((left, VECTOR_BYTES), (right, step_bytes))
        )
        for w in ws:
            for line in range(0, step_bytes, LINE):
                emit_prefetch(builder, builder.add(builder.add(w, ahead), steps.type(line)))
        for lane in range(0, LANES, _WIDTH):
            weights = [_register(builder, format, w, lane) for w in ws]
            for x, cells in zip(xs, tile):
                value = _register(builder, FLOAT32, x, lane)
                for weight, cell in zip(weights, cells):
                    term = builder.fmul(value, weight, flags=["contract"])
                    builder.store(builder.fadd(builder.load(cell), term, flags=["contract"]), cell)
    for address, cells in zip(sums, tile):
        totals = _totals(builder, [builder.load(cell) for cell in cells])
        target = pointer(builder, address, totals.type)
        builder.store(builder.fadd(builder.load(target, align=1), totals), target, align=1)


@intrinsic(prefer_literal=True)
def _add_tile(typer: Any, format: Any, sums: Any, left: Any, right: Any, how: Any) -> Any:
    """`sums` is (address, stride); the factors add how many rows they have, of which 4 are used."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, x, w, how = (cgutils.unpack_tuple(builder, each) for each in args[1:])
        number = cgutils.intp_t

        def row(matrix: Any, index: Any) -> Any:
            return builder.add(matrix[0], builder.mul(matrix[1], index))

        # Columns past the end repeat the first, to stay in bounds.
        columns = [
            row(w, builder.select(builder.icmp_signed("<", at, w[2]), at, number(0)))
            for at in map(number, range(_TILE_COLUMNS))
        ]
        for height in range(1, _TILE_ROWS + 1):
            is_due = builder.icmp_signed(
                ">=" if height == _TILE_ROWS else "==", x[2], number(height)
            )
            width = _TILE_COLUMNS if _HAS_32_REGISTERS or height < 3 else _TILE_COLUMNS // 2
            with builder.if_then(is_due):
                xs = [row(x, number(at)) for at in range(height)]
                for first in range(0, _TILE_COLUMNS, width):
                    outs = [
                        builder.add(row(target, number(at)), number(4 * first))
                        for at in range(height)
                    ]
                    part = columns[first : first + width]
                    _emit_tile(builder, format.literal_value, outs, xs, part, how)

    pair, triple = (types.UniTuple(types.int64, count) for count in (2, 3))
    return types.void(format, pair, triple, triple, pair), emit


@lowered(vector, vector)
def _by_column(builder: Any, by_tile: Any) -> Any:
    order = [_TILE_COLUMNS * (at % _SPACING) + at // _SPACING for at in range(LANES)]
    return shuffle(builder, by_tile, by_tile, order)


@inlined
def upcast_bytes(length: int) -> int:
    """The size of a row that `upcast_row` writes. An odd count of lines spreads a cache's load."""
    return (length + LANES - 1) // LANES * VECTOR_BYTES + LINE


@inlined
def upcast_row(X: int, target: int, source: int, length: int) -> None:
    whole = length - length % LANES
    for at in range(0, whole, LANES):
        store(FLOAT32, target, at, None, load(X, X, source, at, None))
    if whole < length:
        store(FLOAT32, target, whole, None, load(X, X, source, whole, length - whole))


@inlined
def dot_products(X: int, sums: Any, left: Any, right: Any, length: int, is_last: bool) -> None:
    """sums[i, j] = left[i] · right[j], for upcast rows `left`, and at most 32 rows `right`.

    Each is (address, stride), and the factors add their number of rows. All 32 sums are written.
    Unless `is_last`, the caller goes on to the next 32 rows.
    """
    itemsize = ITEMSIZES[X]
    x, x_stride, height = left
    w, w_stride, count = right
    whole, spare = length - length % LANES, stack_space(_SPARE_BYTES)
    for row in range(height):
        store(FLOAT32, sums[0] + row * sums[1], 0, None, splat(0))
    is_near = is_last or LANES * w_stride > _FURTHEST_AHEAD
    ahead = 8 * LINE if is_near else LANES * w_stride
    # Few rows read each column once, from end to end. More rows reuse a block of all columns.
    span, tiles = 1 if height <= _TILE_ROWS else _SPACING, min(count, _SPACING)
    for first in range(0, tiles, span):
        start = 0
        while start < length:
            stop = min(start + _BLOCK, whole) if start < whole else length
            for row in range(0, height, _TILE_ROWS):
                rows = (x + row * x_stride + 4 * start, x_stride, height - row)
                for tile in range(first, min(first + span, tiles)):
                    address, stride = w + tile * w_stride + start * itemsize, _SPACING * w_stride
                    columns = (count - tile - 1) // _SPACING + 1
                    if start == whole:  # The last few elements go through zero-padded copies.
                        for each in range(columns):
                            rest = load(X, X, address + each * stride, 0, stop - start)
                            store(X, spare + each * VECTOR_BYTES, 0, None, rest)
                        address, stride = spare, VECTOR_BYTES
                    target = (sums[0] + row * sums[1] + 4 * _TILE_COLUMNS * tile, sums[1])
                    how = ((stop - start - 1) // LANES + 1, ahead if row == 0 else 4 * LINE)
                    _add_tile(X, target, rows, (address, stride, columns), how)
            start = stop
    for row in range(height):
        address = sums[0] + row * sums[1]
        store(FLOAT32, address, 0, None, _by_column(floats(address, 0)))


@inlined
def floats(address: int, at: int) -> Any:
    return load(FLOAT32, FLOAT32, address, at, None)


@inlined
def _add_weighted(
    X: int, ROWS: int, sums: Any, left: Any, right: Any, part: int | None, scale: Any
) -> None:
    address, stride, count = right
    first, second = splat(0), splat(0)
    for k in range(count):
        value = load(X, X, address + k * stride, 0, part)
        first += value * read(left[0] + 4 * k, types.float32)
        if ROWS == 2:
            second += value * read(left[0] + left[1] + 4 * k, types.float32)
    store(FLOAT32, sums[0], 0, None, floats(sums[0], 0) + first * scale)
    if ROWS == 2:
        store(FLOAT32, sums[0] + sums[1], 0, None, floats(sums[0] + sums[1], 0) + second * scale)


@inlined
def add_weighted_rows(X: int, sums: Any, left: Any, right: Any, width: int, scale: Any) -> None:
    """sums[i] += scale * Σ left[i, k] * right[k], over one vector of columns, or `width` if less.

    The matrices are given as for `dot_products`. The sums' lanes are in the order of format X.
    """
    row = 0
    while row < left[2]:
        target, factors = (sums[0] + row * sums[1], sums[1]), (left[0] + row * left[1], left[1])
        if width < LANES:
            _add_weighted(X, 1, target, factors, right, width, scale)
        elif row + 1 == left[2]:
            _add_weighted(X, 1, target, factors, right, None, scale)
        else:
            _add_weighted(X, 2, target, factors, right, None, scale)
            row += 1
        row += 1
