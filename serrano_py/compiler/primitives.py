"""The closed set of primitives: all that is left of a graph after the trace.

There are hundreds of operators, but most are written in terms of others, and the trace puts those
in their place. Whatever works on a trace, such as fusion or lowering, therefore needs a rule only
for the classes that are listed here, and often only for their categories.

Two kinds of node are a `CALL` whatever their class: one that runs a user's code, and one that the
trace keeps as it was written, because data decides a setting or a shape of it.
"""

from __future__ import annotations

import enum

from serrano_py.core import settings
from serrano_py.core.operator import Operator
from serrano_py.graph import autodiff, control, deferred, loops, scans
from serrano_py.operators import (
    containers,
    convolution,
    creation,
    debugging,
    detection,
    elementwise,
    hashing,
    indexing,
    integer_products,
    joining,
    linear,
    maps,
    ngrams,
    planes,
    pooling,
    quantization,
    ranking,
    reductions,
    requirements,
    rounding,
    routing,
    signals,
    small_types,
    strings,
    text,
    trees,
    updates,
    views,
    windows,
)
from serrano_py.operators.linalg import base, determinants, qr, spectra, systems
from serrano_py.scalar.expression import can_fail, ordered


class Category(enum.Enum):
    """How a primitive runs."""

    FORMULA = "scalar expressions, which fusion joins with their neighbours into one kernel"
    VIEW = "its input's memory under other strides, which takes no step"
    COPY = "a copy of each input into a view of the result"
    UPDATE = "a copy into a view of its first input, or of a copy if that is read afterwards"
    KERNEL = "a kernel of its own; or its NumPy form, on a device that has none for its types"
    CALL = "Python: its NumPy form, which may call a library such as LAPACK"
    CONTROL_FLOW = "bodies, which are traced and made of primitives in their turn"


PRIMITIVES: dict[Category, tuple[type[Operator], ...]] = {
    Category.FORMULA: (elementwise.FormulaOperator,),
    Category.VIEW: (
        views.ReshapeOperator,
        views.TransposeOperator,
        views.SliceOperator,
        views.BroadcastOperator,
        views.StridedOperator,
        # These change no element either, but tell a later pass something.
        views.IdentityOperator,
        windows.ChannelsFirstOperator,
        windows.ChannelsLastOperator,
        planes.FromPlanesOperator,
        quantization.AllowInt8ActivationsOperator,
    ),
    Category.COPY: (joining.ConcatOperator, views.UnsliceOperator),
    Category.UPDATE: (updates.UpdateSliceOperator,),
    Category.KERNEL: (
        # Products and windows. Fusion gives most of them an epilogue (`compiler/fused.py`).
        linear.MatMulOperator,
        integer_products.ByteMatMulOperator,
        convolution.CorrelateOperator,
        integer_products.ByteCorrelateOperator,
        convolution.FilterGradientOperator,
        pooling.WindowMaxOperator,
        pooling.WindowSumOperator,
        planes.PlanarOperator,
        windows.FoldOperator,
        windows.UnfoldOperator,
        # Signals.
        signals.ConvolveOperator,
        signals.DFTOperator,
        signals.STFTOperator,
        # Stacks of small matrices.
        base.InterleavedOperator,
        # Decision trees.
        trees.TreeEnsembleOperator,
        # Along an axis.
        reductions.ReduceSumOperator,
        reductions.ReduceMeanOperator,
        reductions.ReduceProdOperator,
        reductions.ReduceMaxOperator,
        reductions.ReduceMinOperator,
        reductions.CumSumOperator,
        reductions.CumProdOperator,
        reductions.CumMaxOperator,
        reductions.CumMinOperator,
        ranking.ArgMaxOperator,
        ranking.ArgMinOperator,
        ranking.TopKOperator,
        ranking.SortOperator,
        ranking.SearchSortedOperator,
        rounding.RoundRowsOperator,
        # Indices, checks and sizes.
        indexing.GatherOperator,
        indexing.ScatterOperator,
        indexing.CheckedClassOperator,
        requirements.AssertOperator,
        creation.SizesOperator,
    ),
    Category.CALL: (
        # LAPACK.
        systems.SolveOperator,
        systems.SubstitutionOperator,
        systems.CholeskyOperator,
        determinants.DetOperator,
        determinants.LogDetOperator,
        determinants.CofactorsOperator,
        qr.QROperator,
        spectra.EighOperator,
        spectra.SVDOperator,
        # Data decides the shape of the result.
        indexing.NonZeroOperator,
        ranking.UniqueOperator,
        routing.LastWriterOperator,
        detection.NonMaxSuppressionOperator,
        # Sequences and optionals, which are Python's objects.
        containers.EmptyOperator,
        containers.OptionalOperator,
        containers.OptionalGetElementOperator,
        containers.OptionalHasElementOperator,
        containers.SequenceAtOperator,
        containers.SequenceConstructOperator,
        containers.SequenceEraseOperator,
        containers.SequenceInsertOperator,
        containers.SequenceLengthOperator,
        containers.SplitToSequenceOperator,
        containers.ConcatFromSequenceOperator,
        # Maps and strings, likewise.
        hashing.MurmurHash3Operator,
        maps.CastMapOperator,
        maps.DictVectorizerOperator,
        maps.ZipMapOperator,
        strings.StringCastOperator,
        strings.StringConcatOperator,
        strings.StringEqualOperator,
        strings.StringLookupOperator,
        strings.StringWhereOperator,
        text.RegexFullMatchOperator,
        text.StringNormalizerOperator,
        text.StringSplitOperator,
        text.TextVectorizerOperator,
        text.TokenizerOperator,
        # Effects, and a user's `backward`.
        debugging.PrintOperator,
        debugging.CheckNumericsOperator,
        autodiff.BackwardOperator,
        autodiff.AwaitedBackwardOperator,
        # The trace folds these into sizes, unless the node must be a step of its own.
        creation.ShapeOperator,
        creation.SizeOperator,
        creation.RankOperator,
        # Too rare at run time to have a kernel.
        small_types.BitCastOperator,
        small_types.HeldBytesOperator,
        small_types.PowerOfTwoOperator,
        small_types.UnpackBitsOperator,
        detection.MaxRoiPoolOperator,
        detection.RoiAlignOperator,
        ngrams.TfIdfVectorizerOperator,
        signals.MelWeightMatrixOperator,
    ),
    Category.CONTROL_FLOW: (
        control.IfOperator,
        scans.ScanOperator,
        loops.LoopOperator,
        deferred.DeferredOperator,
    ),
}

_CATEGORIES = {kind: category for category, kinds in PRIMITIVES.items() for kind in kinds}


def can_refuse(op: Operator) -> bool:
    """Whether some values of its inputs make this primitive raise an error."""
    if isinstance(op, elementwise.FormulaOperator):
        return any(map(can_fail, ordered(op.roots)))
    checks_indices = indexing.GatherOperator | indexing.ScatterOperator
    return isinstance(
        op, checks_indices | indexing.CheckedClassOperator | requirements.AssertOperator
    )


def category_of(op: Operator) -> Category | None:
    """None if `op` is no primitive. A user's subclass of one has the category of its base."""
    return _CATEGORIES.get(next(filter(settings.is_ours, type(op).__mro__)))
