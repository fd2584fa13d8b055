"""Operators on strings and on the text in them."""

from typing import Any

from serrano_py.core.settings import settings_of
from serrano_py.graph.symbol import Symbol
from serrano_py.onnx_io.alike import mirrors, writes_alike
from serrano_py.onnx_io.contrib import CONTRIB, declare_contrib
from serrano_py.onnx_io.nodes import ML, Converted, OnnxNode, converts
from serrano_py.onnx_io.writer import Writer, type_code, writes
from serrano_py.operators import strings, text
from serrano_py.operators.hashing import MurmurHash3Operator

mirrors("RegexFullMatch", text.RegexFullMatchOperator)
mirrors("StringConcat", strings.StringConcatOperator)
mirrors("StringNormalizer", text.StringNormalizerOperator)
mirrors("StringSplit", text.StringSplitOperator)
writes_alike("Equal", strings.StringEqualOperator)
writes_alike("Where", strings.StringWhereOperator)

declare_contrib(
    "Tokenizer",
    "X",
    "Y",
    mark=int,
    mincharnum=int,
    pad_value=str,
    separators=tuple[str, ...] | None,
    tokenexp=str | None,
)


@converts("Tokenizer", domain=CONTRIB)
def _read_tokenizer(node: OnnxNode) -> Converted:
    return node.apply(node.operator(text.TokenizerOperator), node.input(0))


@writes(text.TokenizerOperator)
def _write_tokenizer(w: Writer, op: text.TokenizerOperator, x: Symbol) -> Any:
    attributes: dict[str, Any] = settings_of(op) | {"separators": op.separators or None}
    return w.node("Tokenizer", x, domain=CONTRIB, **attributes)


declare_contrib("MurmurHash3", "X", "Y", seed=0, positive=1)


@converts("MurmurHash3", domain=CONTRIB)
def _read_hash(node: OnnxNode) -> Converted:
    return node.apply(MurmurHash3Operator(node["seed"], node.flag("positive")), node.input(0))


@writes(MurmurHash3Operator)
def _write_hash(w: Writer, op: MurmurHash3Operator, x: Symbol) -> Any:
    return w.node("MurmurHash3", x, domain=CONTRIB, seed=op.seed, positive=int(op.positive))


@writes(strings.StringCastOperator)
def _write_cast(w: Writer, op: strings.StringCastOperator, x: Symbol) -> Any:
    return w.node("Cast", x, to=type_code(op.to))


@writes(strings.StringLookupOperator)
def _write_lookup(w: Writer, op: strings.StringLookupOperator, x: Symbol) -> Any:
    return w.node(
        "LabelEncoder",
        x,
        domain=ML,
        keys_strings=op.keys,
        values_int64s=op.values,
        default_int64=op.default,
    )
