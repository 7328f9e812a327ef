"""Models that declare nothing, and are deployed as they are."""

import os
import re
import shutil
from pathlib import Path

import onnx
import pytest
import torch

import stagecast
from stagecast.cli.inspect import inspect
from stagecast.errors import ArtifactError, ConfigError, InputError
from stagecast.model.building import build_model
from stagecast.model.config import Factory
from stagecast.runtime.records import GraphRecord
from stagecast.verify.sequences import growth_note
from stagecast.workflow.paths import Work
from tests.finding import habits
from tests.support import HAS_GPU, assert_good, operators
from tests.verify.mutations import change_constant, plant

BACKEND = "tensorrt" if HAS_GPU else "onnx"
pytestmark = [pytest.mark.gpu] if HAS_GPU else []


def use(project, name, samples="rows", args=None, data=None, **config):
    settings = {
        "model": {"target": f"tests.finding.habits:{name}", "args": args or {}},
        "data": {"target": f"tests.finding.habits:{samples}", **(data or {})},
        "checkpoint": {"from_model": True},
        "precisions": ["fp16"],
        "onnx": {"dynamo": False},
    }
    project.configure(**settings | config)
    return project


def graphs_of(report):
    return [stage.name for stage in report.stages]


def original(name):
    return build_model(Factory(target=f"tests.finding.habits:{name}"), Path())


@pytest.mark.parametrize(
    ("model", "samples", "args"),
    [
        ("Bytes", "photos", {}),
        ("OnImages", "images", {"normalization": "by a hook"}),
        ("OnImages", "images", {"normalization": "by a parametrization"}),
        ("Unproject", "cameras", {}),
        ("Gru", "tracks", {}),
    ],
)
def test_ordinary_code_is_one_graph(project, model, samples, args):
    assert_good(report := use(project, model, samples, args, onnx={"dynamo": True}).deploy())
    assert graphs_of(report) == ["model"]
    assert GraphRecord.read(Path("results/net/work/fp16/model.graph.json")).signature.waits_for_host == (model == "Gru")
    if args:
        assert set(operators(onnx.load("results/net/fp16/model.onnx"))) == {"Cast", "Conv"}


def test_nested_outputs_come_back_in_the_same_nesting(project):
    assert_good(report := use(project, "TaskList", "images").deploy())
    assert graphs_of(report) == ["model"]
    (sample, *_), pipeline = habits.images(), project.load(BACKEND)
    actual, expected = pipeline(sample), original("TaskList")(**sample)
    assert [each.pop("extra") for each in (*actual, *expected)] == [None] * 4
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


def test_a_sample_holds_lists_dicts_numbers_and_text(project):
    assert_good(report := use(project, "Nested", "nested").deploy())
    assert graphs_of(report) == ["model"]
    sample, pipeline = habits.nested()[0], project.load(BACKEND)
    assert pipeline(sample | {"token": "unread"})["output"].shape == (2, 2)
    for changed, problem in [
        ({"options": sample["options"] | {"mode": "mean"}}, "'options.mode' is 'mean', not 'sum'"),
        ({"clouds": sample["clouds"] * 2}, "'clouds.2' is a tensor, not absent"),
        ({"scale": 3}, "no frame had 'scale'"),
    ]:
        with pytest.raises(InputError, match=f"not built for this sample: {problem}"):
            pipeline(sample | changed)


def test_a_variant_or_a_bundle_of_one_graph_needs_neither_code_nor_weights(project, tmp_path):
    shutil.copy(habits.__file__, "own_habits.py")
    project.write("config/config.yaml", "bundle_partial: true")
    use(project, "TaskList", "images", model={"target": "own_habits:TaskList"}).make("bundle")
    bundle = shutil.copytree(next(Path("results").rglob("bundle")), tmp_path / "bundle")
    for file in ["own_habits.py", bundle / "weights.safetensors", *Path("results").rglob("weights.safetensors")]:
        Path(file).unlink()
    with pytest.warns(match="own_habits.py"):
        variant = project.load(BACKEND)
    for pipeline in (variant, stagecast.load(bundle, BACKEND)):
        assert pipeline(habits.images()[0])[1]["size"].shape == (1, 3, 32, 48)


def test_an_operator_that_tensorrt_refuses_stays_in_the_glue(project):
    assert_good(report := use(project, "Splat", onnx={"dynamo": True}).deploy())
    assert graphs_of(report) == ["net"]
    assert "100.0% of the arithmetic runs in engines" in report.notes
    assert any("forward stays in PyTorch" in note and "ScatterND" in note for note in report.notes)


def test_layers_that_feed_each_other_are_one_graph_and_a_fault_in_it_is_located(project):
    assert_good(report := use(project, "Unique").deploy())
    assert graphs_of(report) == ["first+second", "third+fourth"]
    shown = "\n".join(inspect("net"))
    assert re.search(r"forward stays in PyTorch.*habits.py:\d+", shown)
    assert "100.0% of the arithmetic runs in engines" in shown
    assert re.search(r"tiny.* in PyTorch, with 0.0% of the arithmetic: it is too small", shown)
    assert {path.name for path in Work("net").module("any").parents[1].glob("*/*.json")} == {
        "module.json",
        "declaration.json",
    }

    def tamper(path):
        if path.stem == "third+fourth":
            plant(path, change_constant("third", "Gemm", 1, lambda weight: weight * 1.1))

    assert project.deploy(after_precision=tamper).failures[0].startswith("third+fourth, ")


def test_a_module_in_a_loop_is_one_engine_for_each_flag(project):
    assert_good(report := use(project, "Loop").deploy())
    assert graphs_of(report) == ["step", "step-2"]
    x = habits.rows()[0]["x"]
    x[0, 1] = 1000
    with pytest.raises(InputError, match=r"not built for this call: .*'negate' is 'very', not (False|True)"):
        project.load(BACKEND)({"x": x})


def test_modules_that_fill_a_dict_are_one_graph_without_the_entries_that_they_pass_on(project):
    assert_good(report := use(project, "BatchDict").deploy())
    assert graphs_of(report) == ["stages.0+1"]
    assert [each.name for each in onnx.load("results/net/fp16/stages.0+1.onnx").graph.input] == ["batch.points"]


@pytest.mark.parametrize("value", [1000, -1000])
def test_a_branch_that_no_frame_took_is_an_error_and_config_can_avoid_it(project, value):
    assert graphs_of(use(project, "Branches").deploy()) == ["first+second"]
    x = habits.rows()[0]["x"]
    x[0, 0] = value
    with pytest.raises(InputError, match=r"first\+second: the engine was not built for this call: .*stays inside"):
        project.load(BACKEND)({"x": x})
    assert graphs_of(use(project, "Branches", graphs=["first", "second"]).deploy()) == ["first", "second"]
    expected = original("Branches")(x)
    torch.testing.assert_close(project.load(BACKEND)({"x": x})["output"], expected, atol=0.1, rtol=0.01)


def test_what_forward_does_between_two_calls_is_kept(project):
    assert_good(report := use(project, "Hazards").deploy())
    assert graphs_of(report) == ["first", "second", "third+fourth"]


def test_a_module_whose_attributes_are_set_from_outside_is_no_graph(project):
    assert_good(report := use(project, "SetsAttributes").deploy())
    assert graphs_of(report) == ["block.net"]
    assert any("its attribute 'size' is changed between its calls" in note for note in report.notes)


@pytest.mark.parametrize(
    ("path", "problem"), [("blok", "Did you mean 'block'"), ("block", "cannot be a graph: its attribute 'size'")]
)
def test_a_wrong_choice_by_hand_is_explained(project, path, problem):
    with pytest.raises(ConfigError, match=problem):
        use(project, "SetsAttributes", graphs=[path]).deploy()


def test_state_in_attributes_is_verified_along_the_sequence(project):
    assert "needs `sequence: true`" in use(project, "Tracker").deploy().failures[0]
    data = {"args": {"count": 12}, "sequence": True}
    assert_good(report := use(project, "Tracker", data=data).deploy())
    assert graphs_of(report) == ["encode", "fuse"]
    assert any("along the sequence of 8 frames" in note and "does not grow" in note for note in report.notes)
    pipeline, frames = project.load(BACKEND), habits.rows(3)
    for _ in range(2):
        model = original("Tracker")
        for frame in frames:
            torch.testing.assert_close(pipeline(frame)["output"], model(**frame), atol=0.005, rtol=0)
        pipeline.reset()


def test_an_error_that_builds_up_is_called_so():
    assert "it GROWS" in growth_note("onnx/cpu", [1e-4 * 2**frame for frame in range(8)])
    assert "too few frames" in growth_note("onnx/cpu", [1e-4, 1])


def test_a_declared_pipeline_carries_entries_and_a_fault_in_them_is_located(project):
    data = {"args": {"count": 12, "width": 8}, "sequence": True}
    assert_good(use(project, "Streaming", data=data).deploy())
    pipeline, model = project.load(BACKEND), original("Streaming")
    pipeline.warm_up(habits.rows(width=8)[0])
    for frame in [habits.rows(width=8)[0]] * 5:
        torch.testing.assert_close(pipeline(frame), model(**frame), atol=0.005, rtol=0)
    failure, *_ = use(project, "Streaming", args={"forgets": True}, data=data).deploy().failures
    assert "The fault is in build_stages()" in failure
    with pytest.raises(ConfigError, match="carried_entries"):
        use(project, "Streaming", data=data | {"sequence": False}).deploy()


def test_a_report_that_was_cut_off_is_explained_and_made_again(project):
    report = use(project, "TaskList", "images").deploy()
    os.truncate(Path("results/net/fp16", report.target, "report.json"), 100)
    with pytest.raises(ArtifactError, match=r"report\.json is damaged"):
        project.load(BACKEND)
    assert_good(project.deploy())
    assert project.load(BACKEND)
