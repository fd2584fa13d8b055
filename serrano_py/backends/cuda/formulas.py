"""The kernel for any formula: elementwise chains, softmax, layer norm and every epilogue.

A team of neighbouring threads takes a stretch of one row. If the formula reduces, the stretch is
the whole row: each reduction is a pass over it, and a last pass stores the results. A thread loads
all that it needs before it stores anything, so an output may be one of the inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from serrano_py.backends.cuda.elements import CudaAccumulator, expression
from serrano_py.backends.cuda.kernels import SHARE, CudaEmitter, c_type, indented, team_for
from serrano_py.backends.rows import Fixed, RowOperand, Spread, is_fixed, spread
from serrano_py.core.dtypes import DType
from serrano_py.core.sizes import Dims, ceil_divide, larger, product
from serrano_py.operators.elementwise import FormulaOperator
from serrano_py.plan.steps import View
from serrano_py.scalar.expression import Scalar, argument, cast, ordered

# A team beyond the last row repeats that row with no columns, so that it still reaches every
# barrier.
_INDEXING = """\
const i64 lane = threadIdx.x & (team - 1);
i64 row = i64(blockIdx.x) * (THREADS / int(team)) + threadIdx.x / int(team);
const i64 start = lane + (across > 1 ? peel(row, across) * team * SHARE : 0);
const bool has_row = row < rows;
const i64 end = has_row ? length : 0;
row = has_row ? row : rows - 1;"""


def lower(op: FormulaOperator, inputs: list[View], outputs: list[View], step: CudaEmitter) -> None:
    assert op.shape is not None
    launch(op.roots, op.shape, inputs, outputs, step)


def launch(
    roots: Sequence[Scalar], dims: Dims, inputs: list[View], outputs: list[View], step: CudaEmitter
) -> None:
    bound = spread(roots, dims, inputs, outputs)
    rows, length, team = product(bound.outer), bound.length, team_for(bound.length)
    across = 1 if bound.formula.reductions else ceil_divide(length, team * SHARE)
    if any(y.dims != dims for y in outputs):
        across = larger(across, 1)  # one number for each row is due even if rows are empty
    source = _FormulaSource(bound)
    nbytes = sum(view.size * view.dtype.itemsize for view in (*inputs, *outputs))
    step.launch(
        "formula", source.body(), rows * across * team,
        step.cost(nbytes, 2 * rows * length * bound.formula.instructions),
        rows=rows, length=length, team=team, across=across, **source.arguments,
    )  # fmt: skip


def with_epilogue(
    compute: Callable[[View], None],
    dtype: DType,
    epilogue: Sequence[Scalar],
    others: Sequence[View],
    outputs: list[View],
    step: CudaEmitter,
    *,
    takes: Callable[[View], bool] | None = None,
) -> None:
    """`compute` writes a tensor of `dtype`, which is the first argument of the epilogue.

    It can write to any dense view of that type, and rounds to any other view that it `takes`.
    The epilogue is a launch of its own.
    """
    first, value = outputs[0], argument(0, dtype)
    is_bare = len(epilogue) == 1 and epilogue[0] is cast(value, first.dtype)
    fitting = [y for y in outputs if y.dtype == dtype and y.layout.is_dense]
    if is_bare and (fitting or (takes is not None and takes(first))):
        compute(first)
        return
    compute(target := fitting[0] if fitting else step.allocate(first.dims, dtype))
    launch(epilogue, first.dims, [target, *others], outputs, step)


class _FormulaSource:
    def __init__(self, bound: Spread) -> None:
        self.arguments: dict[str, Any] = {f"c{i}": c for i, c in enumerate(bound.constants)}
        self._formula, self._outer = bound.formula, bound.outer
        self._names = {part: f"v{index}" for index, part in enumerate(bound.formula.parts)}
        self._inputs = {f"x{i}": x for i, x in enumerate(bound.inputs) if isinstance(x, RowOperand)}
        self._outputs = {
            f"y{i}": y for i, y in enumerate(bound.outputs) if isinstance(y, RowOperand)
        }
        self._operands = self._inputs | self._outputs
        #: What is the same all along the row, and has been computed.
        self._known: set[Scalar] = set()

    def body(self) -> str:
        lines = [f"constexpr int SHARE = {SHARE};", _INDEXING, *self._locate()]
        for reduction in self._formula.reductions:
            lines += self._reduce(reduction)
        return "\n".join([*lines, *self._store()])

    def _locate(self) -> list[str]:
        """Move each operand to the team's row."""
        lines = []
        for axis in reversed(range(len(self._outer))):
            if axis:
                self.arguments[f"outer{axis}"] = self._outer[axis]
            lines.append(f"const i64 at{axis} = {f'peel(row, outer{axis})' if axis else 'row'};")
        for name, operand in self._operands.items():
            self.arguments[name] = operand.data
            if not isinstance(operand.step, Fixed):
                self.arguments[f"{name}_step"] = operand.step
            for axis, stride in enumerate(operand.strides):
                if stride != 0:
                    self.arguments[f"{name}_stride{axis}"] = stride
                    lines.append(f"{name} += at{axis} * {name}_stride{axis};")
        return lines

    def _reduce(self, reduction: Scalar) -> list[str]:
        kind, (x,), name = reduction.primitive[4:], reduction.args, self._names[reduction]
        total = CudaAccumulator.of(kind, x.dtype)
        self.arguments[f"{name}_total"] = total.start
        lines = self._pass([x], [total.take(f"{name}_total", self._names[x])])
        result = f"team_total<{total.combiner}>({name}_total, team)" + " / length" * (
            kind == "mean"
        )
        self._known.add(reduction)
        return [*lines, self._define(reduction, f"{c_type(reduction.dtype)}({result})")]

    def _store(self) -> list[str]:
        along: list[tuple[Scalar, str]] = []
        once: list[tuple[Scalar, str]] = []
        for root, (name, y) in zip(self._formula.roots, self._outputs.items(), strict=True):
            is_once = is_fixed(y.step, 0) and root not in self._formula.varying
            (once if is_once else along).append((root, self._element(name)))
        lines = self._uniform([root for root, _ in once])
        if along:
            stores = [f"{element} = {self._names[root]};" for root, element in along]
            lines += self._pass([root for root, _ in along], stores)
        return lines + [f"if (has_row && start == 0) {y} = {self._names[x]};" for x, y in once]

    def _pass(self, roots: list[Scalar], uses: list[str]) -> list[str]:
        """A loop over the thread's columns, in which `uses` have the values of `roots`."""
        before, parts = self._uniform(roots), self._needed(roots)
        loaded = {p: f"{self._names[p]}_loaded" for p in parts if p.primitive == "argument"}
        loads = [f"{name}[i] = {self._value(part)};" for part, name in loaded.items()]
        values = [self._define(p, f"{loaded[p]}[i]" if p in loaded else None) for p in parts]
        lines = [f"{c_type(part.dtype)} {name}[SHARE];" for part, name in loaded.items()]
        lines += [*_each_column(loads), *_each_column(values + uses)]
        if self._formula.reductions:
            opening = "for (i64 first = start; first < end; first += team * SHARE) {"
        else:
            opening = "if (const i64 first = start; first < end) {"
        return [*before, opening, *indented(lines), "}"]

    def _uniform(self, roots: list[Scalar]) -> list[str]:
        """Compute what `roots` need that is the same all along the row."""
        parts = [part for part in self._needed(roots) if part not in self._formula.varying]
        self._known.update(parts)
        return [self._define(part) for part in parts]

    def _needed(self, roots: list[Scalar]) -> list[Scalar]:
        needed = set(roots)
        for part in reversed(parts := ordered(roots)):
            if part in needed and part not in self._known:
                needed.update(part.args)
        return [part for part in parts if part in needed and part not in self._known]

    def _define(self, part: Scalar, value: str | None = None) -> str:
        return f"const {c_type(part.dtype)} {self._names[part]} = {value or self._value(part)};"

    def _value(self, part: Scalar) -> str:
        match part.primitive:
            case "argument":
                return self._element(f"x{part.detail}")
            case "hoisted":
                return f"c{part.detail}"
            case "position":
                return "column"
        return expression(part, [self._names[arg] for arg in part.args])

    def _element(self, name: str) -> str:
        if is_fixed(step := self._operands[name].step, 0):
            return f"{name}[0]"
        return f"{name}[column * {step if isinstance(step, Fixed) else f'{name}_step'}]"


def _each_column(lines: list[str]) -> list[str]:
    return [
        "#pragma unroll",
        "for (int i = 0; i < SHARE; ++i) {",
        "    if (const i64 column = first + i * team; column < end) {",
        *indented(indented(lines)),
        "    }",
        "}",
    ]
