"""Tree ensembles against ONNX Runtime, and against the specification where that has a fault."""

import asyncio
import collections
import contextlib
import itertools
import operator
import time

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import serrano_py as sr
from serrano_py import functions as F
from serrano_py.backends import devices
from serrano_py.backends.cpu.trees import walking
from serrano_py.delegates import Profiler
from tests.backends.cpu.sweep import baseline

TESTS = {
    "LEQ": operator.le,
    "LT": operator.lt,
    "GTE": operator.ge,
    "GT": operator.gt,
    "EQ": operator.eq,
    "NEQ": operator.ne,
}
#: Thresholds and features alike, so that most rows lie exactly on some threshold.
VALUES = np.float32([-np.inf, -3e38, -1.5, -1e-45, -0.0, 0, 1e-45, 0.1, 1, 2, 3, np.inf])
FEATURES = 5


def file_of(kind, dtype="float32", width=FEATURES, **attributes):
    outputs = ["label", "y"] if kind.endswith("Classifier") else ["y"]
    arrays = {k: numpy_helper.from_array(v) for k, v in attributes.items() if type(v) is np.ndarray}
    node = helper.make_node(kind, ["x"], outputs, domain="ai.onnx.ml", **attributes | arrays)
    x = helper.make_tensor_value_info(
        "x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["n", width]
    )
    graph = helper.make_graph([node], "trees", [x], [onnx.ValueInfoProto(name=y) for y in outputs])
    opsets = [
        helper.make_opsetid("", 21),
        helper.make_opsetid("ai.onnx.ml", 5 if kind == "TreeEnsemble" else 3),
    ]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def rows(count, dtype="float32", seed=0):
    near = np.concatenate([VALUES.astype(dtype), [np.nan]], dtype=dtype)
    near = np.concatenate(
        [near, np.nextafter(near, 9, dtype=dtype), np.nextafter(near, -9, dtype=dtype)]
    )
    return np.random.default_rng(seed).choice(near, (count, FEATURES))


def grown(rng, depth, votes, modes=TESTS):
    """A list of (target, weight), or a branch: (mode, feature, value, NaN is true, no, yes)."""
    if not depth or rng.random() < 0.15:
        return votes()
    mode = str(rng.choice([*modes]))
    value = rng.choice(VALUES, rng.integers(1, 5)) if mode == "MEMBER" else rng.choice(VALUES)
    sides = [grown(rng, depth - 1, votes, modes) for _ in range(2)]
    return mode, int(rng.integers(FEATURES)), value, int(rng.integers(2)), *sides


def older(trees, prefix):
    """The attributes of the older operators. The ids of the trees leave gaps, as they may."""
    nodes, votes, ids = [], [], collections.defaultdict(itertools.count)

    def add(tree, node):
        nodes.append(row := [tree, next(ids[tree]), "LEAF", 0, 0.0, 0, 0, 0])
        if isinstance(node, list):
            votes.extend((tree, row[1], *vote) for vote in node)
        else:
            row[2:] = (
                f"BRANCH_{node[0]}",
                node[1],
                float(node[2]),
                node[3],
                *(add(tree, x) for x in node[4:]),
            )
        return row[1]

    for index, tree in enumerate(trees):
        add(2 * index, tree)
    names = (
        "treeids nodeids modes featureids values missing_value_tracks_true falsenodeids truenodeids"
    )
    return dict(
        zip([f"nodes_{name}" for name in names.split()], zip(*nodes, strict=True), strict=True)
    ) | dict(
        zip(
            [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")],
            zip(*votes, strict=True),
            strict=True,
        )
    )


def newer(trees, dtype):
    branches, leaves, members = [], [], []

    def add(node):
        if isinstance(node, list):
            leaves.append(node[0])
            return len(leaves) - 1, 1
        branches.append(
            row := [[*TESTS, "MEMBER"].index(node[0]), node[1], np.append(node[2], 0)[0], node[3]]
        )
        members.extend([*node[2], np.nan] if node[0] == "MEMBER" else [])
        index = len(branches) - 1
        row += [*add(node[4]), *add(node[5])]
        return index, 0

    roots = [
        add(("LEQ", 0, 0, 0, tree, tree) if isinstance(tree, list) else tree)[0] for tree in trees
    ]
    names = "modes featureids splits missing_value_tracks_true"
    names += " falsenodeids falseleafs truenodeids trueleafs"
    found = dict(
        zip([f"nodes_{name}" for name in names.split()], zip(*branches, strict=True), strict=True)
    )
    return found | {
        "tree_roots": roots,
        "nodes_modes": np.uint8(found["nodes_modes"]),
        "nodes_splits": np.array(found["nodes_splits"], dtype),
        "membership_values": np.array(members, dtype) if members else None,
        "leaf_targetids": [target for target, _ in leaves],
        "leaf_weights": np.array([weight for _, weight in leaves], dtype),
    }


def specified(trees, x, targets, aggregate):
    """What the specification says, one row and one tree at a time."""
    result = np.zeros((len(x), targets))
    for row, totals in zip(x, result, strict=True):
        votes = []
        for node in trees:
            while not isinstance(node, list):
                mode, feature, value, nan_is_true, *sides = node
                holds = (
                    row[feature] in value if mode == "MEMBER" else TESTS[mode](row[feature], value)
                )
                node = sides[bool(holds or (nan_is_true and np.isnan(row[feature])))]
            votes += node
        for target in {target for target, _ in votes}:
            combine = {"MIN": min, "MAX": max}.get(aggregate, sum)
            totals[target] = combine(weight for each, weight in votes if each == target)
    return result / len(trees) if aggregate == "AVERAGE" else result


def forest(seed, targets, width, count=11, depth=5, modes=TESTS, least=-8):
    """With a `width` of 0, each tree has one target, as in boosting."""
    rng = np.random.default_rng(seed)

    def votes(tree):
        chosen = (
            rng.permutation(targets)[: rng.integers(1, width + 1)] if width else [tree % targets]
        )
        return lambda: [(int(each), int(rng.integers(least, 9)) / 8) for each in chosen]

    def any_votes():
        return votes(0)()

    return [grown(rng, depth, any_votes if width else votes(tree), modes) for tree in range(count)]


def theirs(source, x):
    return onnxruntime.InferenceSession(source).run(None, {"x": x})


def every_way(source, x, tmp_path):
    """Our results, and those of the saved file here and in ONNX Runtime."""
    (model := sr.load(source)).save(path := tmp_path / "saved.onnx")
    return [[*model(x=x).values()], [*sr.load(path)(x=x).values()], theirs(path, x)]


AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("targets", "width"), [(1, 0), (3, 0), (4, 1), (4, 3)])
@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_a_regressor(aggregate, targets, width, dtype, tmp_path):
    trees, x, base = forest(targets, targets, width), rows(150, dtype), np.arange(targets) / 4
    options = {"n_targets": targets, "aggregate_function": aggregate, "base_values": base.tolist()}
    source = file_of("TreeEnsembleRegressor", dtype, **older(trees, "target"), **options)
    want = (specified(trees, x, targets, aggregate) + base).astype("float32")
    for (got,) in every_way(source, x, tmp_path):
        np.testing.assert_allclose(got, want, 1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("aggregate", "width"), [*itertools.product(AGGREGATES, [0, 1])])
def test_the_newer_operator(aggregate, width, dtype, tmp_path):
    trees, x = forest(1, 3, width, modes=[*TESTS, "MEMBER", "MEMBER"]), rows(150, dtype)
    options = {"n_targets": 3, "aggregate_function": AGGREGATES.index(aggregate)}
    source = file_of("TreeEnsemble", dtype, **newer(trees, dtype), **options)
    for (got,) in every_way(source, x, tmp_path):
        np.testing.assert_allclose(
            got, specified(trees, x, 3, aggregate).astype(dtype), 1e-6, strict=True
        )


@pytest.mark.parametrize(("targets", "width"), [(1, 0), (4, 3)])
@pytest.mark.parametrize("aggregate", ["SUM", "MIN"])
@pytest.mark.parametrize("way", ["NumPy", "the oldest processor"])
def test_another_way_to_compute(way, aggregate, targets, width, monkeypatch):
    if way == "NumPy":
        monkeypatch.setattr(walking, "forest_in", lambda _: None)
    else:
        monkeypatch.setattr(devices, "host", baseline)
    trees, x = forest(6, targets, width), rows(40)
    options = {"n_targets": targets, "aggregate_function": aggregate}
    model = sr.load(file_of("TreeEnsembleRegressor", **older(trees, "target"), **options))
    np.testing.assert_array_equal(model(x=x)["y"], specified(trees, x, targets, aggregate))


@pytest.mark.parametrize("width", [0, 2])
@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_few_trees_take_several_rows_at_once(count, width):
    trees, x = forest(count, 2, width, count), rows(19)
    model = sr.load(file_of("TreeEnsembleRegressor", **older(trees, "target"), n_targets=2))
    for n in (1, 3, 8, 19):
        np.testing.assert_array_equal(model(x=x[:n])["y"], specified(trees, x[:n], 2, "SUM"))


@pytest.mark.parametrize("nan_is_true", [0, 1])
def test_sets_that_are_empty_large_or_repetitive(nan_is_true):
    sets = [[], [2.0, 2.0, -0.0, 0.0], [*range(-3, 300, 2)], [-np.inf, np.inf], [0.1]]
    trees = [
        ("MEMBER", 0, np.float32(each), nan_is_true, [(index, 0.0)], [(index, 1.0)])
        for index, each in enumerate(sets)
    ]
    x = np.float32([*range(-5, 305), *rows(200)[:, 0]])[:, None]
    source = file_of("TreeEnsemble", width=1, **newer(trees, "float32"), n_targets=len(sets))
    np.testing.assert_array_equal(sr.load(source)(x=x)["y"], specified(trees, x, len(sets), "SUM"))


def test_a_vote_of_nan_is_no_extreme():
    trees = [[(0, 1.0)], [(0, np.nan)], [(0, 2.0)]]
    source = file_of(
        "TreeEnsembleRegressor", **older(trees, "target"), n_targets=1, aggregate_function="MIN"
    )
    assert sr.load(source)(x=rows(1))["y"] == np.nanmin([1, np.nan, 2])


@pytest.mark.parametrize("is_scan", [False, True])
def test_a_function_keeps_the_kernel(is_scan, monkeypatch):
    trees, x, lowered = forest(7, 1, 0), rows(12), []
    model = sr.load(file_of("TreeEnsembleRegressor", **older(trees, "target"), n_targets=1))
    monkeypatch.setattr(walking, "Units", lambda *a, u=walking.Units: lowered.append(a) or u(*a))

    def scanned(parts):
        return F.scan(lambda count, part: (count + 1, model(x=part)["y"]), np.float32(0), parts)[1]

    function = sr.jit(scanned if is_scan else sr.vmap(lambda part: model(x=part)["y"]))
    got = function(x.reshape(4, 3, FEATURES))
    np.testing.assert_array_equal(got, specified(trees, x, 1, "SUM").reshape(4, 3, 1))
    assert {count for count, *_ in lowered} == {3 if is_scan else 12}


TRANSFORMS = "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("labels", "voted", "width", "least", "base"),
    [
        ([7, 5, 3], 3, 0, -8, [0.5, 0, -0.25]),
        (["a", "b", "c", "d"], 4, 4, 0, None),
        ([1, 2, 3, 4, 5, 6], 6, 1, -30, None),  # some classes get no vote
        ([4, 9], 1, 0, -8, None),
        ([4, 9], 1, 0, -8, [0.25]),
        ([4, 9], 1, 0, -8, [0.25, 0.5]),
        (["no", "yes"], 1, 0, 0, [-0.5]),
    ],
)
def test_a_classifier(labels, voted, width, least, base, transform):
    attributes = older(forest(2, voted, width, count=3, least=least), "class")
    attributes["classlabels_strings" if type(labels[0]) is str else "classlabels_int64s"] = labels
    source = file_of(
        "TreeEnsembleClassifier", **attributes, base_values=base, post_transform=transform
    )
    (label, scores), want = sr.load(source)(x=(x := rows(200))).values(), theirs(source, x)
    np.testing.assert_array_equal(label, want[0], strict=True)
    np.testing.assert_allclose(scores, want[1], 1e-5, 1e-6, strict=True)


def test_two_classes_that_both_get_votes_are_two_like_any_others():
    trees, x = forest(3, 2, 2, least=0), rows(50)
    source = file_of("TreeEnsembleClassifier", **older(trees, "class"), classlabels_int64s=[4, 9])
    label, scores = sr.load(source)(x=x).values()
    np.testing.assert_array_equal(scores, want := specified(trees, x, 2, "SUM"))
    np.testing.assert_array_equal(label, np.array([4, 9])[want.argmax(1)])


def test_two_base_values_do_not_silence_the_second_class():
    attributes = older([("LEQ", 0, 0.5, 0, [(1, 2.0)], [(1, -1.0)])], "class")
    source = file_of(
        "TreeEnsembleClassifier", width=1, **attributes, classlabels_int64s=[4, 9],
        base_values=[0.25, 0.5],
    )  # fmt: skip
    label, scores = sr.load(source)(x=[[0.0], [1.0]]).values()
    assert (label.tolist(), scores.tolist()) == ([4, 9], [[0.25, -0.5], [0.25, 2.5]])


@pytest.mark.parametrize("transform", [*TRANSFORMS, "PROBIT"])
@pytest.mark.parametrize("targets", [1, 2])
def test_a_regressors_transform(targets, transform):
    attributes = older(forest(4, targets, 0, count=4, least=1), "target")
    options = {"n_targets": targets, "post_transform": transform, "aggregate_function": "AVERAGE"}
    source = file_of("TreeEnsembleRegressor", **attributes, **options)
    np.testing.assert_allclose(
        sr.load(source)(x=rows(30))["y"], theirs(source, rows(30))[0], 1e-4, 1e-6
    )


def stump(**changes):
    tree = ("LEQ", 1, 0.5, 0, [(0, 2.0)], [(0, 1.0)])
    return older([tree], "target") | {"n_targets": 1} | changes


def test_a_threshold_in_float64_is_not_rounded_and_integers_are_rows_too():
    attributes = stump(nodes_values=None, nodes_values_as_tensor=np.array([0.1, 0, 0]))
    x = np.float32([[0, 0.1], [0, np.nextafter(np.float32(0.1), np.float32(0))]])
    assert sr.load(file_of("TreeEnsembleRegressor", width=2, **attributes))(x=x)["y"].tolist() == [
        [2],
        [1],
    ]
    model = sr.load(file_of("TreeEnsembleRegressor", "int64", 2, **stump()))
    assert model(x=[[0, 0], [0, 1]])["y"].tolist() == [[1], [2]]
    assert model(x=np.zeros((0, 2), int))["y"].shape == (0, 1)


def test_a_forest_of_leaves_alone():
    source = file_of(
        "TreeEnsembleRegressor", **older([[(0, 1.0)], [(0, 2.0)]], "target"), n_targets=1
    )
    assert sr.load(source)(x=rows(2))["y"].tolist() == [[3], [3]]


def test_it_is_one_kernel_whose_bits_do_not_depend_on_the_other_rows():
    trees, x, profiler = forest(5, 1, 0, count=40, depth=12), rows(3000), Profiler()
    attributes = older(trees, "target")
    attributes["target_weights"] = [weight / 3 for weight in attributes["target_weights"]]
    model = sr.load(file_of("TreeEnsembleRegressor", **attributes, n_targets=1))
    whole = model.run({"x": x}, delegate=profiler)["y"]
    np.testing.assert_allclose(whole[:40], specified(trees, x[:40], 1, "SUM") / 3, 1e-5, 1e-6)
    assert all(model(x=x[i : i + 1])["y"] == whole[i] for i in range(0, 3000, 97))
    assert "TreeEnsemble" in {record.kind for record in profiler.records}


def chain(depth, copies=1):
    """A tree that finds the first whole number, up to `depth`, that x does not exceed."""
    ids = np.arange(depth)
    return file_of(
        "TreeEnsemble",
        width=1,
        n_targets=1,
        tree_roots=[0] * copies,
        nodes_modes=np.zeros(depth, "uint8"),
        nodes_featureids=[0] * depth,
        nodes_splits=ids.astype("float32"),
        nodes_truenodeids=ids.tolist(),
        nodes_trueleafs=[1] * depth,
        nodes_falsenodeids=(ids + 1).tolist(),
        nodes_falseleafs=[0] * (depth - 1) + [1],
        leaf_targetids=[0] * (depth + 1),
        leaf_weights=np.arange(depth + 1, dtype="float32"),
    )


def test_a_deep_thin_tree_takes_room_for_its_nodes_only():
    y = sr.load(chain(20_000))(x=[[-5], [12_344.5], [1e9]])["y"]
    assert y.tolist() == [[0], [12_345], [20_000]]


def test_a_long_run_is_cancelled():
    model, x = sr.load(chain(5_000, copies=800)), np.full((100_000, 1), 1e9, "float32")
    start = time.monotonic()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(model.run_async({"x": x}), 0.05))
    assert time.monotonic() - start < 10  # the whole run would take minutes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "tree 0 has no node 7"),
        ({"nodes_nodeids": [0, 1, 1]}, "same id"),
        ({"nodes_featureids": [FEATURES, 0, 0]}, "at least 6 features"),
        ({"nodes_featureids": [-1, 0, 0]}, "a feature"),
        ({"nodes_featureids": [2**32, 0, 0]}, "a feature"),
        ({"nodes_featureids": [0]}, "differ in length"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "'BRANCH' is not supported"),
        ({"target_ids": [0, 1]}, "a target"),
        ({"target_ids": [0, -1]}, "a target"),
        ({"target_nodeids": [1, 4]}, "no node 4"),
        ({"base_values": [1.0, 2.0]}, "2 base values"),
        ({"n_targets": 2**40}, "targets"),
    ],
)
def test_a_malformed_tree_is_refused_at_load(changes, message):
    with pytest.raises(sr.ModelError, match=message):
        sr.load(file_of("TreeEnsembleRegressor", **stump(**changes)))


@pytest.mark.parametrize(
    "changes",
    [
        {"tree_roots": [1]},
        {"tree_roots": [-1]},
        {"nodes_truenodeids": [2]},
        {"nodes_trueleafs": [0], "nodes_truenodeids": [0]},
        {"nodes_modes": np.uint8([7])},
        {"nodes_modes": np.uint8([6])},
        {"nodes_modes": np.uint8([6]), "membership_values": np.float32([1, np.nan, 2])},
        {"nodes_splits": np.array(["0.5"], object)},
        {"dtype": "int32"},
    ],
)
def test_so_is_one_of_the_newer_operator(changes):
    attributes = newer([("LEQ", 1, 0.5, 0, [(0, 2.0)], [(0, 1.0)])], "float32") | changes
    with pytest.raises(sr.ModelError):
        sr.load(file_of("TreeEnsemble", **attributes, n_targets=1))


@pytest.mark.parametrize("prefix", ["nodes_", "leaf_", "tree_", "target_"])
@pytest.mark.parametrize("kind", ["TreeEnsemble", "TreeEnsembleRegressor"])
def test_empty_tables_are_refused_or_give_no_votes(kind, prefix):
    tree = ("LEQ", 1, 0.5, 0, [(0, 0.0)], [(0, 0.0)])
    attributes = newer([tree], "float32") if kind == "TreeEnsemble" else older([tree], "target")
    proto = onnx.load_from_string(file_of(kind, **attributes, n_targets=1))
    for each in proto.graph.node[0].attribute:
        if each.name.startswith(prefix):
            del each.ints[:], each.floats[:], each.strings[:]
            if each.type == each.TENSOR:
                each.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each.t)[:0]))
    with contextlib.suppress(sr.ModelError):
        assert sr.load(proto)(x=rows(1))["y"] == 0


def test_too_few_features_and_damaged_tables_are_errors(tmp_path):
    model = sr.load(file_of("TreeEnsembleRegressor", width=None, **stump()))
    with pytest.raises(sr.InputError, match="at least 2 features"):
        model(x=[[0.0]])
    model.save(tmp_path / "saved.onnx")
    proto = onnx.load(tmp_path / "saved.onnx")
    (children,) = [each for each in proto.graph.initializer if each.dims == [1, 2]]
    children.raw_data = np.int32([5, -9]).tobytes()
    with pytest.raises(sr.ModelError, match="a child"):
        sr.load(proto)
