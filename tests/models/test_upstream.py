"""The shipped configs for other frameworks' checkpoints, against figures from those frameworks' own code."""

import re
from functools import lru_cache

import pytest
import torch
import yaml

from stagecast.errors import CheckpointError, ConfigError
from stagecast.lidar.simulator import SimulatedScenes
from stagecast.model import import_paths
from stagecast.model.checkpoints import load_strictly
from stagecast.model.project import config_file, read_yaml
from stagecast.models.bevfusion import BEVFusion
from stagecast.models.centerpoint import CenterPoint
from stagecast.models.importers import mmdet3d_bevfusion, mmdet3d_centerpoint, pointcept_ptv3
from stagecast.models.ptv3 import PTv3
from tests.models.seeded import UPSTREAM, state_dict_of
from tests.support import ROOT, assert_good, on_both

CASES = yaml.safe_load((UPSTREAM / "figures.yaml").read_text())
SCENES = {"seed": 5, "extent": 12, "azimuth_steps": 90, "sweeps": 2}


def figures_of(predictions):
    if "probabilities" in predictions:
        shares = predictions["probabilities"]
        return {"mean": shares.mean(dim=0), "three points": shares[[0, 1000, 3000]].amax(dim=1)}
    rows = torch.column_stack([predictions[name] for name in ("boxes", "scores", "labels")])
    best = rows[predictions["scores"].argmax()]
    return {"count": torch.tensor([float(len(rows))]), "best": best, "mean magnitude": rows.abs().mean(dim=0)}


@lru_cache(maxsize=1)
def checkpoint_of(name):
    stored = {key: torch.tensor(values) for key, values in CASES[name].get("stored", {}).items()}
    return state_dict_of(CASES[name]["layers"]) | stored


def imported(name, **changes):
    config = read_yaml(ROOT / config_file(name))
    args = config["model"]["args"] | CASES[name]["args"] | changes
    model = import_paths.resolve(config["model"]["target"], ROOT)(**args).eval()
    convert = import_paths.resolve(config["checkpoint"]["convert"], ROOT)
    load_strictly(model, convert(checkpoint_of(name), model), name)
    return model


@torch.no_grad()
def assert_agrees(name, model):
    figures = figures_of(model(SimulatedScenes(**SCENES)[0]["points"]))
    expected = {key: torch.tensor(values) for key, values in CASES[name]["figures"].items()}
    torch.testing.assert_close(figures, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_an_import_gives_its_sources_figures(name):
    assert_agrees(name, imported(name))


@pytest.mark.parametrize(
    ("name", "wrong", "line"),
    [
        ("awml_centerpoint", {"task_kernel": 3, "use_intensity": True}, "task_kernel: 1  # the model has 3"),
        (
            "awml_centerpoint_short_range",
            {"pillar_center_z": True, "neck_scales": [0.5, 1, 2], "tasks": None, "task_kernel": 3},
            "a pillar has 9 features, and the model's has 10",
        ),
        ("awml_bevfusion", {"max_time_lag": 0.5}, "max_time_lag: 0.2  # the model has 0.5"),
        (
            "awml_bevfusion",
            {"use_intensity": True, "octaves": 5, "point_range": [-8.5, -8.5, -3, 8.5, 8.5, 5]},
            "octaves: 4",
        ),
        ("mmdet3d_bevfusion", {"encode_means": True, "shared_conv_norm_act": True}, "encode_means: false"),
        ("autoware_ml_bevfusion", {"decoder": "mmdet3d", "backbone_depths": [5, 4]}, "decoder: autoware_ml"),
        (
            "autoware_ml_ptv3",
            {"stem_kernel": 5, "convolve_skip": False, "decoder_depths": [0, 1, 0, 0]},
            "stem_kernel: 1",
        ),
    ],
)
def test_where_config_contradicts_the_checkpoint_the_errors_lines_put_it_right(name, wrong, line):
    with pytest.raises(CheckpointError, match=re.escape(line)) as error:
        imported(name, **wrong)
    lines = yaml.safe_load(str(error.value).split("Write under model.args:")[1])
    assert_agrees(name, imported(name, **wrong | lines))


def test_awmls_bounds_may_not_be_dropped():
    weights = state_dict_of("awml_bevfusion")
    with pytest.raises(CheckpointError, match="bounds cannot be checked"):
        mmdet3d_bevfusion(weights, imported("awml_bevfusion"))


def test_another_number_of_classes_and_another_head_are_named():
    with pytest.raises(CheckpointError, match=r"classes: \[...\]  # 7 names; the model has 2\n  tasks: null"):
        imported("autoware_ml_centerpoint", classes=["car", "bus"], tasks=[2], nms_per_class=False)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("backbone.enc.enc0.block0.attn.rpe.rpe_table", "enable_rpe"),
        ("backbone.enc.enc0.block0.norm1.0.norm.2.weight", "PDNorm"),
    ],
)
def test_layers_that_ptv3_lacks_are_named(key, message):
    with torch.device("meta"), pytest.raises(CheckpointError, match=message):
        pointcept_ptv3({key: torch.ones(3)}, PTv3())


def test_a_converter_for_another_model_is_refused():
    with pytest.raises(CheckpointError, match=r"is for CenterPoint, and model\.target gave a Linear"):
        mmdet3d_centerpoint({}, torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("kind", "args", "message"),
    [
        (CenterPoint, {"task_kernel": 1}, "Give tasks too"),
        (CenterPoint, {"task_nms_radii": [1]}, "Give tasks too"),
        (CenterPoint, {"tasks": [7], "task_nms_iou": 0.2, "task_nms_radii": [1]}, "Remove one"),
        (CenterPoint, {"tasks": [3, 4], "task_nms_radii": [1]}, "1 radii for 2 tasks"),
        (CenterPoint, {"tasks": [7], "task_nms_iou": 20}, "between 0 and 1"),
        (CenterPoint, {"point_features": 3, "use_intensity": False}, "fourth column"),
        (BEVFusion, {"decoder": "awml"}, "Valid: autoware_ml, mmdet3d"),
        (BEVFusion, {"border_peaks": "filter"}, "true, false or filtered"),
        (PTv3, {"curves": 3}, "must be 2 or 4"),
        (PTv3, {"origin": "frames"}, "Did you mean 'frame'"),
    ],
)
def test_arguments_that_mean_nothing_are_refused(kind, args, message):
    with pytest.raises(ConfigError, match=message):
        kind(**args)


@on_both
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "mmdet3d_centerpoint_rotated",
        "awml_centerpoint_short_range",
        "awml_bevfusion",
        "autoware_ml_bevfusion",
        "autoware_ml_ptv3",
    ],
)
def test_an_import_deploys(project, name):
    torch.save({"state_dict": checkpoint_of(name)}, "weights.pth")
    with torch.no_grad():
        torch.save([imported(name)(SimulatedScenes(**SCENES)[0]["points"])], "saved.pt")
    project.use_shipped(
        name,
        args=CASES[name]["args"],
        checkpoint=read_yaml(ROOT / config_file(name))["checkpoint"] | {"path": "weights.pth"},
        data={"target": "stagecast.lidar.simulator:SimulatedScenes", "args": SCENES | {"frames": 1}},
        precisions=["fp32"],  # on these weights, BEVFusion's dense graph does not pass in fp16
        onnx={"dynamo": False},
        verification={"saved_predictions": "saved.pt"},
    )
    assert_good(project.deploy(name))
