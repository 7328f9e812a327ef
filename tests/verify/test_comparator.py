from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stagecast import Capacity
from stagecast.errors import DeclarationError
from stagecast.model.trees import tree_map_only
from stagecast.runtime.backends.signature import Signature, TensorSpec
from stagecast.verify.graph_outputs import GraphOutputs
from stagecast.verify.pairing import require_comparable
from tests.support import compared

NAN, INF = float("nan"), float("inf")
t = torch.tensor


def compare(reference, test):
    """`stagecast verify` has arrays where the workflow has tensors, and must measure the same."""
    sides = [{"output": reference}], [{"output": test}]
    found, on_arrays = (
        compared(*sides).outputs,
        compared(*tree_map_only(torch.Tensor, torch.Tensor.numpy, sides)).outputs,
    )
    assert found.keys() == on_arrays.keys()
    for name, each in found.items():
        other = on_arrays[name].model_dump()
        for key, value in each.model_dump().items():
            same = pytest.approx(other[key], rel=1e-4) if isinstance(value, float) else other[key]
            assert (value.replace("torch.", "") if isinstance(value, str) else value) == same
    return found


@pytest.mark.parametrize("shape", [(), (7,), (300, 5), (2, 40, 24), (1, 24, 9, 9)])
def test_scores_and_labels_of_any_rank_are_measured(shape):
    scores = torch.rand(shape)
    noisy = scores + 0.05 * torch.randn(shape)
    found = compare({"score": scores, "label": (scores * 4).int()}, {"score": noisy, "label": (noisy * 4).int()})
    assert found["output[score]"].max_abs == pytest.approx(float((noisy - scores).abs().max()))
    assert found["output[label]"].unequal == int(((scores * 4).int() != (noisy * 4).int()).sum())


def test_it_recurses_through_lists_and_tuples():
    found = compare([t([1.0, 2]), (t([3.0]), 4.0)], (t([1.5, 2]).half(), [t([3.0]), 2.0]))
    assert {name: each.max_abs for name, each in found.items()} == {
        "output[0]": 0.5,
        "output[1][0]": 0,
        "output[1][1]": 2,
    }


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
@pytest.mark.parametrize("count", [2, [2]])
def test_a_graphs_padding_is_cut_and_its_entries_are_lined_up(kind, count):
    stage = SimpleNamespace(capacities={"rows": Capacity(3, "count")}, unordered_by="key")
    specs = {name: TensorSpec(dtype="int64", shape=["rows"]) for name in ("key", "value")}
    task = GraphOutputs(stage, Signature(inputs={}, outputs=specs))
    reference, test = {"key": [5, 7, 0], "value": [1, 2, 0]}, {"key": [7, 5, 9], "value": [2, 1, 9]}
    matched = task.match({"count": kind(count)}, *({k: kind(v) for k, v in each.items()} for each in (reference, test)))
    assert {name: each.tolist() for name, each in matched.test.items()} == {"key": [True, True], "value": [1, 2]}


def test_other_containers_are_refused():
    cache = type("DynamicCache", (), {"__module__": "transformers.cache_utils"})()
    with pytest.raises(DeclarationError, match=r"'past' is a DynamicCache.* use_cache=False"):
        require_comparable({"past": cache})
    with pytest.raises(DeclarationError, match=r"'output\[0\]' is a set, which cannot be compared"):
        compare([{1.0}], [{1.0}])


@pytest.mark.parametrize(
    ("reference", "test", "fault"),
    [
        (torch.ones(2, 1), torch.ones(2), "shape"),
        (t([1.0]), t([1]), "type"),
        (t([True]), t([1]), "type"),
        (t([1.0, 2]), t([1.0, NAN]), "NaN"),
        (t([NAN, 2]), t([1.0, 2]), "NaN"),
        (t([INF]), t([-INF]), "infinite"),
        (t([NAN]), t([NAN]), "the reference itself is NaN"),
        ([t(1.0)], [t(1.0), t(1.0)], "2 items"),
        ([t(1.0)], t([1.0]), "one tensor"),
        ({"a": t(1.0)}, {"b": t(1.0)}, "the entries b"),
        ("car", "bus", "'bus', but the reference has 'car'"),
        (None, t(1.0), "but the reference has None"),
    ],
)
def test_faults_that_no_tolerance_excuses(reference, test, fault):
    assert fault in compare(reference, test)["output"].fault


def test_masks_in_the_same_places_agree():
    found = compare(t([NAN, -INF, 2]), t([NAN, -INF, 2.5]))["output"]
    assert (found.fault, found.max_abs, found.scale) == (None, 0.5, 2)


def test_large_integers_are_compared_exactly():
    assert compare(t([2**60]), t([2**60 + 1]))["output"].unequal == 1


@pytest.mark.parametrize(("shape", "is_one_channel"), [((1, 500, 1), True), ((9, 1, 40, 40), True), ((1, 7, 1), False)])
def test_the_long_axes_of_a_batch_with_one_channel_hold_places(shape, is_one_channel):
    scores = torch.rand(shape)
    assert ("channel" not in compare(scores, scores + 0.1)["output"].where) == is_one_channel
