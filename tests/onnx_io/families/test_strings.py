"""Strings as a dtype, and the operators on them, against ONNX Runtime."""

import asyncio
import threading
from unittest import mock

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.delegates import NumericsCheck, Profiler
from serrano_py.models import model as models
from serrano_py.operators import text
from tests.onnx_io.families.reference import numpy_forms
from tests.onnx_io.families.tabular_nodes import Case, assert_same, check, texts
from tests.onnx_io.small_models import onnx_runtime_results

LONG = "a string that is too long to lie in its array"
WORDS = texts(["de", "España", ""], ["fr", "de", LONG])
TEXTS = texts("The cat, the Hat.", "", "  a  b\tc ", "Straße ÉTÉ x1\n", "a,,b,")
TOKENS = texts([*"abacab#a"], [*"ccbaab##"])
POOL = {"pool_strings": [*"abc", *"ab", *"aa", *"cb", *"aba"], "ngram_counts": [0, 3, 9]}


def tokenizer(x=TEXTS, mark=0, mincharnum=1, **attributes):
    return Case("Tokenizer", x, mark=mark, mincharnum=mincharnum, pad_value="#", **attributes)


def counter(mode, least, most, skips, x=TOKENS, **attributes):
    given = {"min_gram_length": least, "max_gram_length": most, "max_skip_count": skips}
    given |= {"mode": mode, "ngram_indexes": [*range(7)], "weights": [0.5 + i for i in range(7)]}
    return Case("TfIdfVectorizer", x, **given | POOL | attributes)


def parsed(graph):
    opsets = '["": 21, "ai.onnx.ml": 3, "com.microsoft": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}>{graph}")


CASES = [
    Case("Identity", WORDS),
    Case("Transpose", WORDS),
    Case("Flatten", WORDS, axis=0),
    Case("Shape", WORDS),
    Case("Concat", WORDS, WORDS[:, :1], axis=1),
    *(Case("Gather", WORDS[1], at) for at in (np.array(-1), np.int64([[2, 0], [2, 2]]))),
    Case("GatherElements", WORDS, np.int64([[2], [1]]), axis=1),
    Case("Slice", WORDS, np.int64([1]), np.int64([3]), np.int64([1])),
    Case("Tile", WORDS, np.int64([2, 2])),
    Case("Compress", WORDS, np.array([False, True, True]), axis=1),
    Case("Split", WORDS, num_outputs=1),
    Case("Equal", WORDS, WORDS[0]),
    Case("Equal", texts("a\0b", "a\0", "a\0b"), texts("a\0c", "a", "a\0b")),
    *(Case("MurmurHash3", x, seed=-3, positive=0) for x in (WORDS, TEXTS, np.float32([1, 0.1]))),
    *(Case("MurmurHash3", x) for x in (texts(*(LONG[:n] for n in range(10))), np.int64([-1, 7]))),
    Case("Where", np.array([True, False, True]), WORDS, WORDS[::-1]),
    Case("Cast", np.float32([1, 1 / 3, -2e20, np.nan, -np.inf]), to=TensorProto.STRING),
    Case("Cast", np.int64([-(2**62), 7]), to=TensorProto.STRING),
    Case("Cast", texts("1.5", "-1e-3", "NaN", "+INF"), to=TensorProto.FLOAT),
    Case("Cast", texts("9007199254740993", "-2.7"), to=TensorProto.INT64),
    Case("StringConcat", WORDS, WORDS[0]),
    *(
        Case("RegexFullMatch", TEXTS, pattern=p)
        for p in (r"[\w\s,.]*", r"\S+ .*$\n?", r"a[,$b]+\z", r"[[:alpha:]\pL]+ .*\s")
    ),
    Case("StringSplit", TEXTS),
    *(Case("StringSplit", TEXTS, delimiter=d, maxsplit=n) for d in ("", ",") for n in (0, 1, 9)),
    *(
        Case("StringNormalizer", x, case_change_action=action, locale=locale)
        for x in (TEXTS, texts("ΟΔΟΣ", "İx"))
        for action in ("LOWER", "UPPER")
        for locale in ("C.UTF-8", "C")
    ),
    *(
        Case("StringNormalizer", x, stopwords=["DE", "fr"], is_case_sensitive=n, locale="C.UTF-8")
        for x in (WORDS[1], WORDS[1, :2])
        for n in (0, 1)
    ),
    tokenizer(tokenexp=r"\b\w\w+\b"),
    tokenizer(tokenexp="([a-z])+", mark=1, mincharnum=2),
    tokenizer(tokenexp="a|at|(at,)"),
    tokenizer(texts("a\vb c"), tokenexp=r"\S+"),
    tokenizer(WORDS, tokenexp="."),
    tokenizer(separators=[" ", r"(,|\.)"]),
    tokenizer(texts("", " "), separators=[" "], mark=1),
    *(counter(mode, 1, 3, 0) for mode in ("TF", "IDF", "TFIDF")),
    counter("TF", 1, 2, 2),
    counter("TF", 2, 3, 9, TOKENS[0]),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_node_gives_onnx_runtimes_results(case, tmp_path):
    check(case.model, case.feeds, tmp_path)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Add", WORDS, WORDS), "not strings"),
        (Case("Pad", WORDS, np.int64([1, 1, 1, 1])), "not strings"),
        (Case("MatMul", WORDS, WORDS), "not strings"),
        (Case("Equal", WORDS, np.int64([1])), "takes strings"),
        (Case("StringSplit", np.int64([1])), "takes strings"),
        (Case("RegexFullMatch", WORDS), "pattern"),
        *((Case("RegexFullMatch", WORDS, pattern=p), "pattern") for p in ("(", "[b-a]", r"(a)\1")),
        (Case("StringNormalizer", WORDS[0], locale="tr_TR"), "locale"),
        (tokenizer(), "separators"),
        (Case("MurmurHash3", np.int8([1])), "32 or 64 bits"),
        (counter("TF", 1, 1, 0, np.int64([1])), "takes strings"),
        (counter("TF", 1, 1, 0, pool_strings=[*"aac", *"abaacbaba"]), "twice"),
    ],
    ids=str,
)
def test_a_malformed_node_is_refused_at_load(case, message):
    with pytest.raises(sr.ModelError, match=message):
        sr.load(case.model)


def test_constants_branches_loops_and_sequences_hold_strings(tmp_path):
    proto = parsed("""m (string[n] s, bool c) => (string[2] k, string[n] t, string[?] b,
                                                  string[n] l, seq(string[?]) q, string[?] o)
        <string[2] names = {"a", "España"}, int64 three = {3}, int64 one = {1}> {
        k = Identity(names)
        t = Identity(s)
        b = If(c) <then_branch = a () => (string[?] y) { y = Concat<axis = 0>(s, names) },
                   else_branch = b () => (string[?] z) { z = Constant<value_strings = ["x"]>() }>
        l = Loop(three, , s) <body = g (int64 i, bool go, string[n] x) => (bool on, string[n] w) {
            on = Identity(go)  dot = Constant<value_string = ".">()  w = StringConcat(x, dot) }>
        q = SequenceConstruct(s, names)
        o = SequenceAt(q, one)
    }""")
    for way in (True, False):
        check(proto, {"s": WORDS[1], "c": np.array(way)}, tmp_path)


@pytest.mark.parametrize(
    ("index", "result", "is_skipped"),
    [
        ("int64[1] i = {1}", "?, ?", True),
        ("int64 i = {0}", "?", True),
        ("int64 i = {-1}", "?", False),
    ],
)
def test_columns_are_not_joined_only_to_be_gathered_again(index, result, is_skipped, tmp_path):
    proto = parsed(f"""m (string[n, 1] a, string[n, 1] b) => (string[{result}] y) <{index}> {{
        table = Concat<axis = 1>(a, b)  y = Gather<axis = -1>(table, i) }}""")
    feeds = {"a": WORDS[0, :, None], "b": WORDS[1, :, None]}
    model = check(proto, feeds, tmp_path)
    assert ("Concat" not in str(numpy_forms(model, feeds))) == is_skipped


def vectorizer(padding):
    """As scikit-learn's are exported."""
    return parsed(f"""m (string[n] s) => (float[n, 4] y) {{
        lower = StringNormalizer<case_change_action = "LOWER", locale = "C.UTF-8">(s)
        tokens = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "{padding}",
            tokenexp = "[a-z]+">(lower)
        rows = Flatten(tokens)
        counts = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 2,
            max_skip_count = 0, pool_strings = ["the", "a", "b", "a", "b"], ngram_counts = [0, 3],
            ngram_indexes = [0, 1, 2, 3]>(rows)
        y = Sqrt(counts)
    }}""")


@pytest.mark.parametrize("padding", ["#", "b"])
@pytest.mark.parametrize("fed", [TEXTS, TEXTS[:1]])
def test_a_text_vectorizer_makes_no_run_whatever_the_number_of_tokens(padding, fed, tmp_path):
    proto, other = vectorizer(padding), {"s": fed + " A b"}
    for model in (check(proto, {"s": fed}, tmp_path), sr.load(tmp_path / "saved.onnx")):
        assert model.run({"s": fed[:0]})["y"].shape == (0, 4)
        model.run({"s": fed})
        with mock.patch.object(models, "run_blocking", side_effect=AssertionError):
            assert_same(model.run(other).values(), onnx_runtime_results(proto, other))


def test_text_of_any_length_is_never_split_on_the_event_loop():
    model, threads = sr.load(vectorizer("#")), set()

    def note_thread():
        threads.add(threading.current_thread())

    model.run({"s": ["a b"]})
    with mock.patch.object(text, "check_cancelled", note_thread):
        for _ in range(2):
            asyncio.run(model.run_async({"s": ["a b"]}))
    assert threads and threading.current_thread() not in threads


#: Strings are looked up, kernels give the scores, and a label and a map are made of those.
PIPELINE = parsed("""m (string[n] s, float[n, 3] x) => (string[n] y, seq(map(string, float)) p) {
    hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["de", "fr", "España"], zeros = 0>(s)
    sum = Add(hot, x)
    y, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["no", "yes"],
        coefficients = [1.0, 0.0, -1.0, 0.0, 1.0, 2.0], intercepts = [0.0, 0.1],
        post_transform = "SOFTMAX">(sum)
    p = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(scores)
}""")


def request(rows, seed=0):
    rng = np.random.default_rng(seed)
    return {"s": rng.choice(texts("de", "fr", "España"), rows), "x": rng.random((rows, 3), "f")}


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        lambda s: s.astype(str),
        lambda s: s.astype("T"),
        lambda s: s.astype(str).astype(">U8"),
        lambda s: np.array([x.encode() for x in s]),
        lambda s: [x.encode() for x in s],
        lambda s: s.repeat(2)[::2],
    ],
)
def test_strings_are_fed_in_any_form(form):
    feeds, model = request(7), sr.load(PIPELINE)
    for _ in range(2):
        got = model.run(feeds | {"s": form(feeds["s"])})
        assert_same(got.values(), onnx_runtime_results(PIPELINE, feeds))


def test_a_missing_value_among_objects_is_its_str_as_in_onnx_runtime():
    case = Case("Identity", texts("a", np.nan, None))
    assert_same(
        sr.load(case.model).run(case.feeds).values(), onnx_runtime_results(case.model, case.feeds)
    )


@pytest.mark.parametrize(
    "fed", [[1], np.int64([1]), None, "de", [["de"], "fr"], ["\ud800"], np.array([b"\xff"]), ["it"]]
)
def test_what_is_no_known_string_is_refused_even_after_a_good_call(fed):
    model = sr.load(PIPELINE)
    model.run(request(1))
    with pytest.raises(sr.InputError):
        model.run(request(1) | {"s": fed})


def test_strings_are_no_numbers():
    with pytest.raises(sr.InputError, match="'x'"):
        sr.load(PIPELINE).run(request(1) | {"x": np.array([["1", "2", "3"]], "T")})


@pytest.mark.parametrize("function", [sr.jit(lambda x: x), lambda x: F.gather(x, 0)])
def test_functions_on_arrays_take_no_strings(function):
    with pytest.raises(sr.InputError):
        function(np.array(["a"], "T"))


@pytest.mark.parametrize("rows", [1, 700])
def test_a_repeated_call_makes_no_run_and_has_results_of_its_own(rows):
    model, requests = sr.load(PIPELINE), [request(rows, seed) for seed in range(4)]
    model.run(requests[0])
    with mock.patch.object(models, "run_blocking", side_effect=AssertionError):
        results = [model.run(feeds) for feeds in requests]
    for got, feeds in zip(results, requests, strict=True):
        assert_same(got.values(), onnx_runtime_results(PIPELINE, feeds))


@pytest.mark.parametrize("optimize", [True, False])
def test_maps_awaited_calls_and_delegates(optimize):
    model, requests = sr.load(PIPELINE, optimize=optimize), [request(n, n) for n in (1, 1, 5, 900)]

    async def awaited():
        return [await model.run_async(feeds) for feeds in requests]

    listed = [feeds | {"s": feeds["s"].tolist()} for feeds in requests]
    watched = [model.run(feeds, delegate=[Profiler(), NumericsCheck()]) for feeds in requests]
    for results in (model.map(listed), asyncio.run(awaited()), watched):
        for got, feeds in zip(results, requests, strict=True):
            assert_same(got.values(), onnx_runtime_results(PIPELINE, feeds))
