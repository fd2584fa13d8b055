"""The operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest
from onnx.helper import make_node
from onnx.numpy_helper import from_array

import serrano_py as sr
from serrano_py.onnx_io.families.classifiers import POST_TRANSFORMS
from tests.compiler.checking import normal
from tests.onnx_io.families.reference import numpy_forms
from tests.onnx_io.families.tabular_nodes import Case, check, model_of, texts
from tests.onnx_io.small_models import onnx_runtime_results

ML, NAN = "ai.onnx.ml", float("nan")
X, INTEGERS = normal(9, 4), np.int64([[3, -1, 0, 7], [0, 0, 5, 3]])
GAPPED = np.float32([[NAN, 1, -0.0, 2.5], [0, 0, 0, 0], [-3, -1, -2, -np.inf]])
WORDS = texts(["de", "España", ""], ["fr", "de", "a name of more than fifteen bytes"])


def floats(*shape, scale=1.0, seed=1):
    return (normal(*shape, seed=seed) * scale).ravel().tolist()


def linear(labels, rows=None, x=X, **attributes):
    rows, kind = rows or len(labels), "strings" if isinstance(labels[0], str) else "ints"
    given = {"coefficients": floats(rows, 4, scale=0.05), "intercepts": [0.4] * rows}
    return Case("LinearClassifier", x, **{f"classlabels_{kind}": labels} | given | attributes)


def svc(counts, kernel="RBF", x=X, has_probabilities=False, **attributes):
    k, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    given = {
        "classlabels_ints": [10 * i + 3 for i in range(k)],
        "vectors_per_class": counts,
        "support_vectors": floats(sum(counts), 4),
        "coefficients": floats(k - 1, sum(counts), seed=2),
        "rho": floats(pairs, scale=0.1, seed=3),
        "kernel_type": kernel,
        "kernel_params": [0.25, 0.5, 3.0],
    }
    if has_probabilities:
        given |= {"prob_a": floats(pairs, scale=3, seed=4), "prob_b": floats(pairs, seed=5)}
    return Case("SVMClassifier", x, **given | attributes)


def svr(kernel="RBF", x=X, **attributes):
    given = {"n_supports": 5, "support_vectors": floats(5, 4), "coefficients": floats(5, seed=2)}
    given |= {"rho": [0.1], "kernel_type": kernel, "kernel_params": [0.25, 0.5, 2.0]}
    return Case("SVMRegressor", x, **given | attributes)


def encoder(x, version=4, **attributes):
    return Case("LabelEncoder", x, version=version, **attributes)


#: Rows that nearly meet vectors which are far apart, so that a float32 product would cancel.
FAR = normal(5, 4, seed=1) * 300
PAIRS = {"cats_strings": ["de", "fr", "de", "it"], "cats_int64s": [3, 7, 5, 3]}
CASES = [
    *(Case("ArrayFeatureExtractor", x, np.int64([[2, 0]])) for x in (X, X[0], WORDS, X[None])),
    Case("ArrayFeatureExtractor", INTEGERS, np.array(1)),
    Case("Binarizer", np.float32([[0.5, 0.6, -np.inf]]), threshold=0.5),
    Case("FeatureVectorizer", X, X[:, :2].copy(), normal(9, 2, 2), inputdimensions=[3, 4, 4]),
    Case("FeatureVectorizer", INTEGERS[0], inputdimensions=[4]),
    Case("Imputer", GAPPED, imputed_value_floats=floats(4), replaced_value_float=NAN),
    Case("Imputer", GAPPED, imputed_value_floats=[9.0]),
    Case("Imputer", INTEGERS, imputed_value_int64s=[9, 8, 7, 6], replaced_value_int64=3),
    *(Case("Normalizer", GAPPED, norm=norm) for norm in ("MAX", "L1", "L2")),
    Case("Normalizer", INTEGERS[0], norm="L2"),
    *(Case("Scaler", x, offset=floats(4), scale=floats(4, seed=2)) for x in (X, INTEGERS, X[0])),
    Case("Scaler", X.astype(float) + 2**30, offset=[2.0**30], scale=[3.0]),
    Case("OneHotEncoder", WORDS, cats_strings=["fr", "", "de"]),
    Case("OneHotEncoder", INTEGERS, cats_int64s=[7, 0, -1, 3, 5], zeros=0),
    Case("OneHotEncoder", INTEGERS, cats_int64s=[3, 0, 3]),
    Case("OneHotEncoder", GAPPED, cats_int64s=[1, 0, -1]),
    Case("OneHotEncoder", X * 2, cats_int64s=[1, 0, -1]),
    *(
        Case("CategoryMapper", x, default_string="?", default_int64=-5, **PAIRS)
        for x in (WORDS, INTEGERS)
    ),
    *(encoder(x, 1, classes_strings=["fr", "de", "x", "de"]) for x in (WORDS, INTEGERS)),
    *(
        case
        for version in (2, 4)
        for case in (
            encoder(WORDS, version, keys_strings=["de", "", "de"], values_int64s=[4, 5, 6]),
            encoder(WORDS, version, keys_strings=["de"], values_floats=[1.5], default_float=NAN),
            encoder(WORDS, version, keys_strings=["de", "fr"], values_strings=["DE", "FR"]),
            encoder(GAPPED, version, keys_floats=[2.5, NAN, 0.0], values_int64s=[1, 2, 3]),
            encoder(GAPPED, version, keys_floats=[1.0], values_strings=["one"]),
            encoder(INTEGERS, version, keys_int64s=[5, 3, 0, 3], values_floats=floats(4)),
        )
    ),
    encoder(
        WORDS,
        keys_tensor=from_array(texts("fr", "de")),
        values_tensor=from_array(np.int16([1, 2])),
        default_tensor=from_array(np.int16([42])),
    ),
    Case("ZipMap", X, classlabels_int64s=[5, 1, 2, 9]),
    Case("ZipMap", normal(40, 2), classlabels_strings=["no", "sí"]),
    Case("ZipMap", X[0], classlabels_int64s=[0, 1, 2, 3]),
    Case("DictVectorizer", {"b": 1.5, "z": 2.0, "a": 3.0}, string_vocabulary=["a", "c", "b"]),
    Case("DictVectorizer", {"a": 1.5}, string_vocabulary=["a", "c", "a"]),
    Case("DictVectorizer", {7: 0.5, 1: 4.0}, int64_vocabulary=[1, 2, 7]),
    *(
        Case("CastMap", {2: 1.5, 0: -2.25, 9: 3.0}, cast_to=to, map_form=form, max_map=4)
        for to in ("TO_FLOAT", "TO_INT64", "TO_STRING")
        for form in ("DENSE", "SPARSE")
    ),
    *(linear([4, 2, 7], post_transform=name) for name in POST_TRANSFORMS),
    linear(
        [0, 1, 2],
        x=np.eye(4, dtype="float32"),
        coefficients=[1.0, 0, 1, 0, 1, 2, 0, 0, 0, 2, 1, 0],
        intercepts=[0.0] * 3,
        post_transform="SOFTMAX_ZERO",
    ),
    linear(["b", "a"], x=INTEGERS, multi_class=1),
    *(linear(["no", "yes"], 1, X * 9, post_transform=name) for name in POST_TRANSFORMS[:3]),
    linear([0, 1], x=X[0].astype(float)),
    *(
        Case(
            "LinearRegressor",
            X,
            coefficients=floats(n, 4, scale=0.05),
            intercepts=[0.5] * n,
            targets=n,
            post_transform=name,
        )
        for n in (1, 3)
        for name in ("NONE", "SOFTMAX", "PROBIT")
    ),
    Case("LinearRegressor", X[0], coefficients=floats(4)),
    *(svc([3, 2, 4], kernel) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")),
    svc([1, 2, 0, 2, 1], x=normal(60, 4), post_transform="SOFTMAX"),
    *(svc([3, 2], post_transform=name) for name in POST_TRANSFORMS[:3]),
    *(svc(counts, has_probabilities=True) for counts in ([3, 2], [2, 1, 3, 2])),
    *(
        Case(
            "SVMClassifier",
            X,
            classlabels_strings=[*"abc"[:k]],
            coefficients=weights,
            rho=[0.1],
            kernel_params=[0.0] * 3,
        )
        for k, weights in [(3, floats(3, 4)), (2, floats(2, 4)), (2, np.abs(floats(2, 4)).tolist())]
    ),
    *(svr(kernel) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")),
    svr(one_class=1),
    svr(x=GAPPED),
    svr(x=FAR + X[:5], support_vectors=FAR.ravel().tolist()),
    svr(n_supports=0, coefficients=floats(4)),
    *(Case("CDist", X, normal(5, 4, seed=1), metric=m) for m in ("euclidean", "sqeuclidean")),
]

MALFORMED = [
    (Case("FeatureVectorizer", X, X, inputdimensions=[4]), "inputdimensions"),
    (Case("CDist", X, X, metric="cosine"), "cosine"),
    (Case("CDist", X, X[0]), "two matrices"),
    (Case("Imputer", X), "exactly one"),
    (Case("Imputer", X, imputed_value_int64s=[1]), "cannot impute"),
    (Case("Normalizer", X, norm="L3"), "L3"),
    (Case("Normalizer", X[None]), "rows"),
    (Case("Scaler", WORDS, offset=[0.0], scale=[1.0]), "floats or integers"),
    (Case("OneHotEncoder", X, cats_strings=["a"]), "string categories"),
    (Case("OneHotEncoder", X, cats_strings=["a"], cats_int64s=[1]), "exactly one"),
    (Case("CategoryMapper", WORDS, cats_strings=["a"], cats_int64s=[1, 2]), "1 keys, and 2"),
    (encoder(X, keys_int64s=[1], values_int64s=[1]), "int64 keys for float32"),
    (encoder(X, keys_floats=[1.0], values_int64s=[1], default_tensor=from_array(X)), "default"),
    (encoder(X, 2, keys_floats=[1.0], values_tensor=from_array(X[0, :1])), "exactly one"),
    (encoder(X, 99, keys_floats=[1.0], values_int64s=[1]), "ai.onnx.ml opset 99 is newer"),
    (Case("ZipMap", X), "exactly one"),
    (Case("ZipMap", INTEGERS, classlabels_int64s=[0, 1, 2, 3]), "float32"),
    (Case("DictVectorizer", X, string_vocabulary=["a"]), "takes a map"),
    (Case("DictVectorizer", {1: 1.0}, string_vocabulary=["a"]), "string keys"),
    (Case("CastMap", {1: 1.0}, map_form="SPARSE", max_map=0), "max_map"),
    (linear([0, 1, 2], 2), "2 intercepts for 3 labels"),
    (linear([0, 1, 2], coefficients=floats(11)), "do not make 3 rows"),
    (linear([0, 1, 2], post_transform="TANH"), "TANH"),
    (linear([0, 1], 1, post_transform="PROBIT"), "PROBIT"),
    (Case("LinearRegressor", X, coefficients=floats(4), targets=0), "0 rows"),
    (Case("LinearRegressor", X, coefficients=floats(4), intercepts=floats(2)), "intercepts"),
    (svc([3, 2], vectors_per_class=[6, -1]), "vectors_per_class"),
    (svc([3, 2], coefficients=floats(4)), "coefficients"),
    (svc([3, 2, 1], rho=[0.0]), "rho"),
    (svc([3, 2], prob_a=[1.0]), "prob_b"),
    (svc([3, 2], "CUBIC"), "CUBIC"),
    (svr(support_vectors=floats(19)), "support_vectors"),
    (svr(kernel_params=[1.0]), "kernel_params"),
    (svr(post_transform="LOGISTIC"), "LOGISTIC"),
]

BAD_INPUT = [
    (Case("ArrayFeatureExtractor", X, np.int64([-1])), "index"),
    (Case("ArrayFeatureExtractor", WORDS, np.int64([3])), "index"),
    (Case("Binarizer", GAPPED), "NaN"),
    (Case("CDist", X, X[:, :1].copy()), "B"),
    (Case("OneHotEncoder", WORDS, cats_strings=["de"], zeros=0), "no category"),
    (Case("Scaler", X, offset=floats(3), scale=floats(3)), r"\(3,\)"),
    (Case("ZipMap", X, classlabels_int64s=[0, 1]), "one for each label"),
    (Case("CastMap", {-1: 1.0}, map_form="SPARSE"), "-1"),
    (Case("CastMap", {1: "one"}), "one"),
    (linear([0, 1], x=normal(2, 5)), "inner sizes"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_node_gives_onnx_runtimes_results(case, tmp_path):
    check(case.model, case.feeds, tmp_path)


@pytest.mark.parametrize(("case", "message"), MALFORMED, ids=str)
def test_a_malformed_node_is_refused_at_load(case, message):
    with pytest.raises(sr.ModelError, match=message):
        sr.load(case.model)


@pytest.mark.parametrize(("case", "message"), BAD_INPUT, ids=str)
def test_input_that_does_not_fit_is_refused(case, message):
    with pytest.raises(sr.InputError, match=message):
        sr.load(case.model).run(case.feeds)


@pytest.mark.parametrize(
    "case",
    [
        linear(["a", "b"]),
        svc([2, 1, 2], has_probabilities=True),
        Case("ZipMap", X, classlabels_int64s=[0, 1, 2, 3]),
    ],
    ids=str,
)
def test_there_may_be_no_rows(case):
    model = sr.load(case.model)
    assert {len(y) for _ in range(2) for y in model.run({"x0": X[:0]}).values()} == {0}


def test_a_rows_probabilities_do_not_depend_on_how_long_others_take_to_converge():
    model = sr.load(svc([2, 1, 3, 2], has_probabilities=True).model)
    alone = [model.run({"x0": row[None]})["z"][0] for row in X]
    np.testing.assert_allclose(model.run({"x0": X})["z"], alone, atol=1e-6)


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_normalized_row_does_not_depend_on_its_scale(norm, dtype, tmp_path):
    """ONNX Runtime's norms overflow and underflow here."""
    row, limits = np.array([3.0, -2, 0, 3]), np.finfo(dtype)
    scales = [limits.max / 4, limits.max**0.5, 1, limits.tiny, limits.smallest_subnormal]
    case = Case("Normalizer", np.outer(scales, row).astype(dtype), norm=norm)
    expected = row / np.linalg.norm(row, {"MAX": np.inf, "L1": 1, "L2": 2}[norm])
    (model := sr.load(case.model)).save(path := tmp_path / "saved.onnx")
    for y in model.run(case.feeds)["y"], *onnx_runtime_results(onnx.load(path), case.feeds):
        np.testing.assert_allclose(y, np.float32([expected] * 5), 1e-6, strict=True)


def test_a_polynomial_kernel_may_overflow_where_its_score_fits():
    vectors, coefficients = np.abs(normal(5, 4, seed=1)) * 1e7, np.abs(normal(5, seed=2)) * 1e-30
    case = svr(
        "POLY",
        x := np.abs(X) * 1e7,
        support_vectors=vectors.ravel().tolist(),
        coefficients=coefficients.tolist(),
        kernel_params=[1.0, 0.0, 3.0],
    )
    expected = (x.astype(float) @ vectors.T) ** 3 @ coefficients[:, None] + 0.1
    np.testing.assert_allclose(sr.load(case.model).run(case.feeds)["y"], expected, 1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1e11, 1e13, 1e18])
def test_a_gaussian_kernel_does_not_depend_on_the_unit_of_its_features(scale):
    vectors, coefficients = normal(5, 4, seed=1), normal(5, seed=2)
    x = np.vstack([X, np.full(4, np.inf, np.float32)])
    case = svr(
        "RBF",
        x * scale,
        support_vectors=(vectors * scale).ravel().tolist(),
        coefficients=coefficients.tolist(),
        kernel_params=[0.25 / scale**2, 0.0, 3.0],
    )
    expected = np.exp(-0.25 * ((x[:, None] - vectors) ** 2).sum(-1)) @ coefficients[:, None] + 0.1
    np.testing.assert_allclose(sr.load(case.model).run(case.feeds)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("x", [np.zeros((2, 0), np.float32), np.full((1, 2), -np.inf, np.float32)])
def test_normalizing_by_the_maximum_of_no_finite_element(x):
    case = Case("Normalizer", x, norm="MAX")
    (expected,) = onnx_runtime_results(case.model, case.feeds)
    np.testing.assert_array_equal(sr.load(case.model).run(case.feeds)["y"], expected, strict=True)


def test_an_infinite_feature_gives_a_linear_machine_the_limit_of_its_score():
    """ONNX Runtime sums the vectors' infinite terms, of both signs, to NaN."""
    x = np.where(np.eye(4), np.inf, X[:4])
    weights = normal(5, seed=2) @ normal(5, 4, seed=1)
    y = sr.load(svr("LINEAR", x).model).run({"x0": x})["y"]
    np.testing.assert_array_equal(y[:, 0], weights * np.inf)


@pytest.mark.parametrize(
    "case",
    [
        *(svr(kernel) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")),
        svr(one_class=1),
        *(svc(counts, has_probabilities=True) for counts in ([3, 2], [2, 1, 3])),
        *(linear([4, 2, 7], post_transform=name) for name in POST_TRANSFORMS),
        linear([0, 1], 1, post_transform="LOGISTIC"),
    ],
    ids=str,
)
def test_a_nan_feature_shows_in_the_scores_of_its_row_alone(case):
    """ONNX Runtime calls such a row an outlier, or gives each class the same probability."""
    x = X.copy()
    x[2, 1] = NAN
    *_, scores = sr.load(case.model).run({"x0": x}).values()
    assert np.isnan(scores[2]).all() and not np.isnan(np.delete(scores, 2, 0)).any()


def test_maps_that_onnx_runtime_takes_from_c_only():
    for case, expected in [
        (Case("DictVectorizer", {"b": 2**60}, string_vocabulary=["a", "b"]), [0, 2**60]),
        (Case("DictVectorizer", {7: "x", 1: "y"}, int64_vocabulary=[1, 2, 7]), ["y", "", "x"]),
        (Case("CastMap", {3: "7", 1: "-2.5"}), [-2.5, 7]),
    ]:
        assert sr.load(case.model).run(case.feeds)["y"].tolist() == [expected]


def test_maps_keep_the_order_of_their_labels():
    model = sr.load(Case("ZipMap", X, classlabels_int64s=[5, 1, 2, 9]).model)
    for rows in (1, 50):
        assert {tuple(row) for row in model.run({"x0": normal(rows, 4)})["y"]} == {(5, 1, 2, 9)}


@pytest.mark.parametrize("fed", [[{"a": 1.0}] * 2, {"a": "x"}, {1: 1.0}, {"a": [1.0]}, X])
def test_a_map_is_one_dictionary_of_the_declared_types(fed):
    model = sr.load(Case("DictVectorizer", {"a": 1.0}, string_vocabulary=["a", "b"]).model)
    assert model.run({"x0": {}})["y"].tolist() == [[0, 0]]
    assert model.run({"x0": [{"b": 2}]})["y"].tolist() == [[0, 2]]
    with pytest.raises(sr.InputError, match="x0"):
        model.run({"x0": fed})


def test_a_function_may_hold_a_branch_whose_rank_does_not_fit():
    """As KNNImputer is exported, with a `then` branch that no runtime could go on from."""
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18, "own": 1]>
        m (float[n] x) => (float[?] y) { y = own.doubled(x) }
        <domain: "own", opset_import: ["": 18]> doubled (x) => (y) {
            size = Size(x)  one = Constant<value_int = 1>()  c = Equal(size, one)
            b = If(c) <then_branch = a () => (float[?, ?] u) { u = Flatten(x) },
                       else_branch = b () => (float[?] v) { v = Identity(x) }>
            y = Concat<axis = 0>(b, x) }""")
    y = sr.load(proto).run({"x": X[0]})["y"]
    np.testing.assert_array_equal(y, np.tile(X[0], 2))


def test_a_numeric_pipeline_is_only_kernels(tmp_path):
    (classifier,) = linear([4, 2, 7], post_transform="SOFTMAX").model.graph.node
    nodes = [
        make_node(
            "Imputer", ["x"], ["a"], domain=ML, imputed_value_floats=[1.0], replaced_value_float=NAN
        ),
        make_node(
            "LabelEncoder", ["a"], ["b"], domain=ML, keys_floats=[1.0, 0], values_floats=[2.0, 3]
        ),
        make_node("Scaler", ["b"], ["c"], domain=ML, offset=floats(4), scale=floats(4, seed=2)),
        make_node("Normalizer", ["c"], ["x0"], domain=ML, norm="L2"),
        classifier,
    ]
    feeds = {"x": GAPPED}
    model = check(model_of(nodes, feeds), feeds, tmp_path)
    assert numpy_forms(model, feeds) == []
