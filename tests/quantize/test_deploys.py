"""Quantized variants through the workflow: `auto`, QAT, and the demos."""

import json
import re
from pathlib import Path

import pytest
import torch

from stagecast.errors import DataError
from stagecast.model.checkpoints import save_tensors
from stagecast.model.fit import fit
from stagecast.model.project import read_model
from stagecast.runtime.records import quantized_share
from tests.support import HAS_GPU, assert_good, on_both

ACCURACY = {"metric": {"target": "tests.nets:top_accuracy"}}


def placed(report):
    return {layer.name.split("/")[0]: layer.precision for layer in report.stages[-1].layers}


@pytest.mark.skipif(HAS_GPU, reason="on a GPU so small a model gains nothing from 8 bits")
def test_auto_leaves_out_the_one_sensitive_layer_and_searches_again_for_another_gate(project):
    data = {"target": "tests.nets:quadrants", "args": {"labelled": False}}
    output = project.use("Loud", data=data, precisions=["auto"], verification={"tolerance": {"relative": 0.2}}).run()
    assert_good(report := project.report(precision="auto"))
    assert placed(report) == {"layers.0": "int8", "layers.2": "int8", "layers.4": "fp16", "layers.6": "int8"}
    assert "auto estimated speed by counting multiplications" in output
    assert "searched on 6 frames, confirmed on 6 others" in output
    assert "a gate fails with it" in Path("results/net/layers.csv").read_text()
    used = json.loads(Path("results/net/work/search.json").read_text())["frames_used"]
    parts = [used, *report.provenance["frames"].values()]
    assert (list(map(len, parts)), len(set().union(*parts))) == ([12, 4, 8, 26], 50)
    project.edit(verification={"tolerance": 0.01})
    assert "verification.tolerance" in project.stagecast("status")
    assert set(placed(project.deploy()).values()) == {"fp16"}


@pytest.mark.gpu
def test_auto_measures_speed_and_a_forced_precision_is_timed_and_audited(project):
    settings = {"precisions": ["int8", "fp8", "auto"], "verification": {"tolerance": {"relative": 0.2}}}
    project.use("Loud", "quadrants", {"loudness": 1}, **settings).deploy()
    for precision in ("int8", "fp8"):
        assert_good(report := project.report(precision=precision))
        assert report.stages[-1].ran_in["layers.2/Gemm"] == precision
        (note,) = (each for each in report.notes if f"the {precision} engine takes" in each)
        own, half = map(float, re.findall(r"([\d.]+) ms", note))
        assert own == half or ("SLOWER" in note) == (own > half)
    assert_good(report := project.report(precision="auto"))
    (note,) = (each for each in report.notes if "auto measured" in each)
    half, *others = map(float, re.findall(r"([\d.]+) ms", note))
    assert min(others) <= half or set(placed(report).values()) == {"fp16"}


@pytest.mark.slow
def test_qat_recovers_what_int8_loses_and_its_checkpoint_brings_the_placement(project):
    settings = {"steps": 300, "qat_steps": 400, "qat_learning_rate": 0.003, "learning_rate": 0.01}
    settings["data"] = {"target": "tests.nets:quadrants", "args": {"count": 400}}
    project.use("Loud", "quadrants", {"loudness": 1}, fit=settings, verification=ACCURACY, precisions=["int8"])
    model = fit(read_model(Path(), "net"), Path(), "cpu", print)
    model.amplify(400)
    save_tensors(Path("float.safetensors"), model.state_dict())
    project.edit(checkpoint="float.safetensors", stages={"model": {"unquantized": ["layers.6"]}})
    before = project.deploy().checks[-1].metric
    assert before.drop > 0.1

    project.stagecast("fit", "net", "--qat", "--output", "qat.safetensors")
    project.edit(checkpoint="qat.safetensors", stages={})
    report = project.deploy()
    assert placed(report) == {"layers.0": "int8", "layers.2": "int8", "layers.4": "int8", "layers.6": "fp16"}
    assert before.reference["top_accuracy"] - report.checks[-1].metric.test["top_accuracy"] < before.drop / 2


def test_one_frame_is_too_few_to_quantize_but_enough_for_fp16(project):
    project.use("Loud", data={"target": "tests.nets:quadrants", "args": {"count": 1}}, precisions=["fp16", "int8"])
    with pytest.raises(DataError, match="must be verified on other frames"):
        project.deploy()
    assert_good(project.report())


@on_both
@pytest.mark.parametrize("name", ["centerpoint_demo", pytest.param("bevfusion_demo", marks=pytest.mark.slow)])
@torch.no_grad()
def test_the_demos_hold_their_gates_with_most_of_their_arithmetic_quantized(project, name):
    data = {"target": "stagecast.lidar.simulator:SimulatedScenes", "args": {"frames": 8, "seed": 1}}
    precision = "fp8" if HAS_GPU else "int8"  # no release runs INT8 convolutions on the cards that were at hand
    assert_good(report := project.use_shipped(name, precisions=[precision], data=data).deploy(name))
    (dense,) = (stage for stage in report.stages if stage.name == "backbone_neck_head")
    assert quantized_share(layer for layer in dense.layers if layer.operator.startswith("Conv")) > 0.8
    assert (dense.precision, precision in dense.ran_in.values()) == (precision, HAS_GPU)
