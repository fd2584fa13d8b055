"""The fast Fourier transform of many short signals: an STFT's frames, or the rows of a DFT.

Each lane of a vector has a signal of its own (`interleaving.py`). The algorithm is Cooley and
Tukey's, in place and by decimation in frequency. There is one pass for each factor of the length,
its *radix*, and the bins end up in digit-reversed order, which a table undoes.

A real signal of even length is read as a complex one of half the length. Its transform holds those
of the even and of the odd samples, which one more butterfly joins. An inverse transform is the
forward one with its bins in reverse order, divided by the length.

A long complex signal becomes many short ones by Bailey's four-step method. Read as a matrix, its
columns are transformed, multiplied by twiddle factors, and then its rows are transformed. The bins
are that matrix, transposed.
"""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from serrano_py.backends.cpu import interleaving
from serrano_py.backends.cpu.interleaving import Vectors
from serrano_py.backends.cpu.routines import Call, Emitter, Kernel, Routine
from serrano_py.backends.cpu.tiling import Units
from serrano_py.codegen.values import Operand, Pointer, Value
from serrano_py.core.assumptions import concrete, is_equal, is_less
from serrano_py.core.dtypes import FLOAT32, FLOAT64, INT64, frozen
from serrano_py.core.layout import collapse
from serrano_py.core.sizes import apply, ceil_divide, product, smaller
from serrano_py.operators.signals import DFTOperator, STFTOperator
from serrano_py.plan.constants import Literal
from serrano_py.plan.steps import Home, View

#: A butterfly's code grows with the square of its radix, if that is prime.
_RADICES = (8, 4, 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)
#: A longer signal in every lane would not fit in the cache.
_LONGEST = 1 << 13


def obstacle(op: DFTOperator | STFTOperator, inputs: list[View], outputs: list[View]) -> str | None:
    """Why the transform is left to NumPy, if it is."""
    length = _length(op, inputs, outputs)
    if not isinstance(length, int):
        return "the transform's length is open"
    if math.prod(_radices(length)) != length:
        return f"the transform's length has a factor over {_RADICES[-1]}"
    if length > _LONGEST and not (isinstance(op, DFTOperator) and _splits(op, inputs[0], length)):
        return f"the transform's length is over {_LONGEST}"
    is_complex_inverse = isinstance(op, DFTOperator) and op.inverse and not op.onesided
    if is_complex_inverse and inputs[0].dims[-1] != 1 and inputs[0].dtype == FLOAT32:
        return "ONNX's tests expect NumPy's rounding errors of a complex inverse in float32"
    return None


def _splits(op: DFTOperator, x: View, length: int) -> bool:
    """Whether the four-step method serves: it transforms complex signals forward, unpadded."""
    if op.inverse or concrete(x.dims[-1]) != 2 or max(_matrix_shape(length)) > _LONGEST:
        return False
    return is_less(x.dims[op.axis], length) is False


def _length(op: DFTOperator | STFTOperator, inputs: list[View], outputs: list[View]) -> Any:
    """A window's length seldom changes, so a plan may be tied to it.

    A signal's often does. Only a power of two gets a plan of its own, since there are few of those.
    """
    if isinstance(op, STFTOperator):
        return concrete(inputs[1].size)
    whole = inputs[0] if op.onesided and not op.inverse else outputs[0]
    length = whole.dims[op.axis] if op.dft_length is None else op.dft_length
    return concrete(length) if is_equal(apply(int.bit_count, length), 1) else length


def _matrix_shape(length: int) -> tuple[int, int]:
    """Two factors of about the same size."""
    rows, columns = 1, 1
    for radix in sorted(_radices(length), reverse=True):
        rows, columns = max(rows, columns), min(rows, columns) * radix
    return rows, columns


def _radices(length: int) -> list[int]:
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found


@dataclass(frozen=True)
class Form:
    """What a transform takes and gives. Either side may be a real signal's half of a spectrum."""

    from_real: bool
    inverse: bool
    onesided: bool
    is_even: bool

    @property
    def is_halved(self) -> bool:
        return self.from_real and self.is_even

    @property
    def to_real(self) -> bool:
        return self.inverse and self.onesided


class Signals(NamedTuple):
    """Signals of `numbers` floats, which the axes `dims` count.

    The parts of a point lie side by side. So do the points, unless there is a `point_stride`.
    """

    data: Any
    dims: tuple[Any, ...]
    strides: tuple[Any, ...]
    numbers: Any
    point_stride: Any = None


def _signals_in(x: View, points: Any) -> Signals:
    """The first `points` of each signal in `x`, whose last two axes are points and parts."""
    dims, (strides,) = collapse(x.dims[:-2], [x.layout.strides[:-2]])
    parts, stride = concrete(x.dims[-1]) or 1, x.layout.strides[-2]
    return Signals(x, dims, strides, points * parts, None if stride == parts else stride)


def lower_stft(op: STFTOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    (x, window), (y,), length = map(step.dense, inputs), outputs, _length(op, inputs, outputs)
    parts = concrete(x.dims[-1]) or 1
    strides = x.layout.strides[0], op.frame_step * parts
    form = Form(parts == 1, False, op.onesided, length % 2 == 0)
    frames = Signals(x, y.dims[:2], strides, length * parts)
    _launch(frames, _signals_in(y, y.dims[-2]), length, form, step, window=window)


def lower_dft(op: DFTOperator, inputs: list[View], outputs: list[View], step: Emitter) -> None:
    (x,), (result,), length = inputs, outputs, _length(op, inputs, outputs)
    rank, parts = len(x.dims), concrete(x.dims[-1]) or 1
    x = x if parts == 1 or x.layout.strides[-1] == 1 else step.dense(x)
    y = result if result.layout.is_dense else step.allocate(result.dims, result.dtype)
    order = [*sorted(range(rank - 1), key=lambda axis: axis == op.axis % rank), rank - 1]
    source, target = (each.laid_out(each.layout.permute(order)) for each in (x, y))
    form = Form(parts == 1, op.inverse, op.onesided, length % 2 == 0)
    used = smaller(source.dims[-2], length // 2 + 1 if form.to_real else length)
    signals, spectra = _signals_in(source, used), _signals_in(target, target.dims[-2])
    if length <= _LONGEST:
        _launch(signals, spectra, length, form, step)
    else:
        _launch_four_steps(signals, spectra, length, step)
    if y is not result:
        step.copy(y, result)


def _launch_four_steps(signals: Signals, spectra: Signals, length: int, step: Emitter) -> None:
    (rows, columns), count = _matrix_shape(length), product(signals.dims)
    matrices = step.allocate((count, length, 2), FLOAT64)
    between, form = _signals_in(matrices, length), Form(False, False, False, False)
    turns = 2 ** np.arange((rows - 1).bit_length())[:, None] * np.arange(columns) / length
    twiddles = _fixed(Literal(frozen(np.exp(-2j * np.pi * turns).view(FLOAT64))))
    source, target = (_columns(each, rows, columns) for each in (signals, between))
    _launch(source, target, rows, form, step, twiddles=Twiddles(twiddles, len(turns), columns))
    source = Signals(matrices, (count * rows,), (2 * columns,), 2 * columns)
    _launch(source, _columns(spectra, columns, rows), columns, form, step)


def _columns(signals: Signals, rows: int, columns: int) -> Signals:
    """Each complex signal is read as a matrix, whose columns are then the signals."""
    data, dims, strides, _, stride = signals
    stride = 2 if stride is None else stride
    return Signals(data, (*dims, columns), (*strides, stride), 2 * rows, columns * stride)


class Twiddles(NamedTuple):
    """For each of the `columns`, the twiddle factors in `levels` of its rows: 1, 2, 4 and so on."""

    table: Any
    levels: Any
    columns: Any


def _fixed(table: Literal) -> View:
    return View.whole(Home.FIXED, table.spec.dims, table.spec.dtype, table)


def _launch(
    signals: Signals, spectra: Signals, length: int, form: Form, step: Emitter, *,
    window: View | None = None, twiddles: Twiddles | None = None,
) -> None:  # fmt: skip
    lanes, points = step.target.lanes(FLOAT64), length // 2 if form.is_halved else length
    roots, places = map(_fixed, _tables(length, points))
    passes, span = [], points
    for radix in _radices(points):
        passes.append(
            Call(
                butterflies, radix=Radix(radix), points=points, span=span // radix, roots=roots,
                root_step=length // span,
            )
        )  # fmt: skip
        span //= radix
    count = product(signals.dims)
    units = Units.of(ceil_divide(count, lanes), points * (8 * len(passes) + 12))
    call = Call(
        transform, units=units, signals=signals, spectra=spectra, count=count, window=window,
        twiddles=twiddles, form=form, length=length, passes=tuple(passes), roots=roots,
        places=places,
    )  # fmt: skip
    scratch = (4 * length + 3 * lanes) * lanes + 2 * length + lanes
    step.launch(call, tiles=units.tiles, cost=units.cost, scratch=scratch * FLOAT64.itemsize)


@functools.lru_cache(maxsize=32)
def _tables(length: int, points: int) -> tuple[Literal, Literal]:
    """The roots of unity of a `length`, and where the passes over `points` leave each bin."""
    roots = np.exp(-2j * np.pi * np.arange(length) / length).view(FLOAT64)
    places = np.arange(points, dtype=INT64).reshape(_radices(points)).T.flatten()
    return Literal(frozen(roots)), Literal(frozen(places))


class Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def times(self, real: Operand, imag: Operand) -> Complex:
        return Complex(
            self.real.fma(real, -(self.imag * imag)), self.imag.fma(real, self.real * imag)
        )

    def scaled(self, factor: Operand) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def times_minus_i(self) -> Complex:
        return Complex(self.imag, -self.real)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)


class _Numbers:
    """Complex numbers in scratch memory: a vector of real parts, and then one of imaginary."""

    def __init__(self, parts: Vectors) -> None:
        self.parts = parts

    def __getitem__(self, index: Value | int) -> Complex:
        number = self.parts + 2 * index
        return Complex(number[0], number[1])

    def __setitem__(self, index: Value | int, z: Complex) -> None:
        number = self.parts + 2 * index
        number[0], number[1] = z


def transform(
    k: Kernel, tile: Value, /, units: Units, signals: Signals, spectra: Signals, count: Value,
    window: Pointer | None, twiddles: Twiddles | None, form: Form, length: Value,
    passes: tuple[Routine, ...], roots: Pointer, places: Pointer,
) -> None:  # fmt: skip
    """A unit is a signal in each lane."""
    z = Vectors.in_scratch(k)
    spectrum = z + (2 * length + 2 * z.lanes)
    weights = (spectrum + (2 * length + z.lanes)).start
    if window is not None:
        for index in k.range(0, signals.numbers):
            weights[index] = window[index if form.from_real else index >> 1].to(FLOAT64)
        (weights + signals.numbers).clear(z.lanes)
    spacing = 2 if form.from_real and not form.is_halved else 1
    floats = length if form.is_halved else 2 * length
    for group in units.in_tile(k, tile):
        members = interleaving.members(k, group, count)
        with k.when(signals.numbers < floats):
            z.start.clear(floats * z.lanes)
        for index, column in _loaded(k, signals, members, 1 if form.from_real else 2):
            z[index * spacing] = column if window is None else column * weights[index]
        if form.to_real:
            _mirror(k, _Numbers(z), length, form)
        for each in passes:
            each(z.start)
        _write_spectrum(k, _Numbers(z), places, roots, _Numbers(spectrum), length, form)
        if twiddles is not None:
            each_member = k.minimum(k.iota(z.lanes) + group * z.lanes, count - 1)
            _twiddle(k, _Numbers(spectrum), _Numbers(z), twiddles, each_member, length)
        _store(k, spectrum, spectra, members, 1 if form.to_real else 2)


def _starts(k: Kernel, signals: Signals, members: Sequence[Value]) -> list[Pointer]:
    return [signals.data + k.offset(k.unravel(i, signals.dims), signals.strides) for i in members]


def _spaced(k: Kernel, signals: Signals, parts: int) -> Iterator[tuple[Value, Value]]:
    """A loop over the floats of a signal that has a `point_stride`: each one's index and offset."""
    for point in k.range(0, signals.numbers // parts):
        for part in range(parts):
            yield point * parts + part, point * signals.point_stride + part


def _loaded(
    k: Kernel, signals: Signals, members: Sequence[Value], parts: int
) -> Iterator[tuple[Value, Value]]:
    """A loop over the floats of these signals, each as a vector and with its index."""
    starts = _starts(k, signals, members)
    if signals.point_stride is None:
        yield from interleaving.columns(k, starts, signals.numbers)
        return
    for index, offset in _spaced(k, signals, parts):
        vector = starts[0][offset].splat(len(starts))
        for lane, start in enumerate(starts[1:], 1):
            vector = k.select(k.iota(len(starts)) == lane, start[offset], vector)
        yield index, vector.to(FLOAT64)


def _store(
    k: Kernel, source: Vectors, signals: Signals, members: Sequence[Value], parts: int
) -> None:
    starts = _starts(k, signals, members)
    if signals.point_stride is None:
        interleaving.store(k, source, starts, signals.numbers)
        return
    for index, offset in _spaced(k, signals, parts):
        vector = source[index].to(signals.data.dtype)
        for lane, start in enumerate(starts):
            start[offset] = vector.lane(lane)


def _twiddle(
    k: Kernel, bins: _Numbers, factors: _Numbers, twiddles: Twiddles, members: Value, length: Value
) -> None:
    """Multiply bin i of column j by the root of unity to the power i * j.

    A table of all the `factors` would be as large as the signal. Each level doubles the rows that
    have one, so a factor's error grows only with the number of bits in its row.
    """
    offsets = members % twiddles.columns * 2
    factors.parts[0], factors.parts[1] = 1.0, 0.0
    for level in k.range(0, twiddles.levels):
        span, row = k.size(1) << level, twiddles.table + level * twiddles.columns * 2
        root = row.gather(offsets), (row + 1).gather(offsets)
        for index in k.range(span, k.minimum(2 * span, length)):
            factors[index] = factor = factors[index - span].times(*root)
            bins[index] = bins[index].times(*factor)


def _mirror(k: Kernel, z: _Numbers, length: Value, form: Form) -> None:
    """Complete a real signal's spectrum from its first half."""
    z.parts[1] = 0.0
    if form.is_even:
        z.parts[length + 1] = 0.0
    for index in k.range(1, (length + 1) >> 1):
        z[length - index] = z[index].conjugate()


def _write_spectrum(
    k: Kernel, z: _Numbers, places: Pointer, roots: Pointer, spectrum: _Numbers, length: Value,
    form: Form,
) -> None:  # fmt: skip
    """Put the bins that the passes left at their `places` in order, as the `form` wants them."""
    scale, zero = 1 / length.to(FLOAT64), k.constant(0, FLOAT64, z.parts.lanes)

    def write(index: Value | int, bin: Complex, is_real: bool = False) -> None:
        """A real signal's bin, and its mirror image. A zero is +0, whose phase is 0 and not pi."""
        bin = bin.plus(Complex(zero, zero))
        spectrum[index] = bin = bin.conjugate().scaled(scale) if form.inverse else bin
        if not (form.onesided or is_real):
            spectrum[length - index] = bin.conjugate()

    if not form.from_real:
        for index in k.range(0, length):
            source = k.select(index == 0, 0, length - index) if form.inverse else index
            bin = z[places[source]].scaled(scale) if form.inverse else z[places[source]]
            if form.to_real:
                spectrum.parts[index] = bin.real
            else:
                spectrum[index] = bin.plus(Complex(zero, zero))
    elif not form.is_halved:
        write(0, Complex(z[0].real, zero), is_real=True)
        for index in k.range(1, (length + 1) >> 1):
            write(index, z[places[index]])
    else:
        half, (evens, odds) = length >> 1, z[0]
        write(0, Complex(evens + odds, zero), is_real=True)
        write(half, Complex(evens - odds, zero), is_real=True)
        for index in k.range(1, (half >> 1) + 1):
            own, other = z[places[index]], z[places[half - index]].conjugate()
            even = own.plus(other).scaled(0.5)
            root = (roots[2 * index + part] * 0.5 for part in (0, 1))
            odd = own.minus(other).times_minus_i().times(*root)
            write(half - index, even.minus(odd).conjugate())
            write(index, even.plus(odd))


@dataclass(frozen=True)
class Radix:
    """A bare int would be read at run time, and this is known when the code is written."""

    points: int


def butterflies(
    k: Kernel, start: Value, /, radix: Radix, points: Value, span: Value, roots: Pointer,
    root_step: Value,
) -> None:  # fmt: skip
    """One pass, which splits each transform of `radix * span` points into `radix` of `span`."""
    z = _Numbers(Vectors(k, start.pointer(FLOAT64)))

    def butterfly(first: Value, root: Value | None) -> None:
        indices = [first + span * leg for leg in range(radix.points)]
        for leg, bin in enumerate(_small_transform([z[index] for index in indices])):
            if leg and root is not None:
                twiddle = roots + root * (2 * leg)
                bin = bin.times(twiddle[0], twiddle[1])
            z[indices[leg]] = bin

    for block in k.range(0, points, span * radix.points):
        butterfly(block, None)  # whose twiddle factors are all 1
        for offset in k.range(1, span):
            butterfly(block + offset, offset * root_step)


def _small_transform(x: Sequence[Complex]) -> list[Complex]:
    """The transform of a few points, written out: by halves if they are even, else by its sums."""
    count, half = len(x), len(x) // 2
    if count == 1:
        return [*x]
    if count % 2 == 0:
        even, odd = _small_transform(x[::2]), _small_transform(x[1::2])
        for i in range(1, half):
            root = cmath.exp(-2j * math.pi * i / count)
            odd[i] = (
                odd[i].times_minus_i() if 4 * i == count else odd[i].times(root.real, root.imag)
            )
        return [*map(Complex.plus, even, odd), *map(Complex.minus, even, odd)]
    # Points j and -j meet the same cosine and opposite sines, and so do bins i and -i.
    sums = [x[j].plus(x[-j]) for j in range(1, half + 1)]
    differences = [x[j].minus(x[-j]).times_minus_i() for j in range(1, half + 1)]
    bins = [functools.reduce(Complex.plus, sums, x[0])] * count
    for i in range(1, half + 1):
        angles = [2 * math.pi * (i * j % count) / count for j in range(1, half + 1)]
        cosines = _weighted(sums, [*map(math.cos, angles)]).plus(x[0])
        sines = _weighted(differences, [*map(math.sin, angles)])
        bins[i], bins[-i] = cosines.plus(sines), cosines.minus(sines)
    return bins


def _weighted(terms: Sequence[Complex], weights: Sequence[float]) -> Complex:
    total = terms[0].scaled(weights[0])
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total = Complex(term.real.fma(weight, total.real), term.imag.fma(weight, total.imag))
    return total
