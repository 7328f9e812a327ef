"""What Autoware's nodes demand of a model and of its parameters. tests/workflow/test_bundles.py has the engines."""

import numpy as np
import pytest
import yaml

from stagecast.errors import ConfigError
from stagecast.lidar.grid import VoxelGrid
from stagecast.models.bevfusion import BEVFusion
from stagecast.models.centerpoint import CenterPoint
from stagecast.models.ros import grid_parameters

SMALL = {"backbone_channels": [8, 8, 8], "backbone_depths": [0, 0, 0], "neck_channels": 8, "head_channels": 8}
DEMO = "centerpoint_demo"
ONE_SCENE = {"target": "stagecast.lidar.simulator:SimulatedScenes", "args": {"frames": 1}}


def parameters_of(model):
    (text,) = model.bundle_files().values()
    return yaml.safe_load(text)["/**"]["ros__parameters"]


@pytest.mark.parametrize(
    ("args", "sizes"),
    [({}, (5, 11)), ({"use_intensity": False}, (4, 10)), ({"use_intensity": False, "pillar_center_z": False}, (4, 9))],
)
def test_centerpoints_parameters_have_its_features_and_a_threshold_a_class(args, sizes):
    node = parameters_of(CenterPoint(["car", "motorcycle"], layout="autoware", **SMALL, **args))
    model = node["model_params"]
    assert node["trt_precision"] == "strongly-typed"
    assert (model["point_feature_size"], model["encoder_in_feature_size"]) == sizes
    assert model["detection_score_thresholds"] == {
        "distance_bin_upper_limits": [73],
        "min_confidence_scores": {"CAR": [0.1], "MOTORBIKE": [0.1]},
    }


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ({"point_features": 6}, "4 or 5 features a point, but the model reads 6"),
        ({"pillar_center_z": False}, "makes 11 encoder inputs of 5 point features, but the model takes 10"),
        ({"encoder_channels": [64]}, "32 features a pillar, but encoder_channels ends in 64"),
        ({"backbone_strides": [1, 2, 2], "neck_scales": [2, 4, 8]}, "the strides give 0.5"),
    ],
)
def test_a_centerpoint_that_the_node_cannot_run_is_refused(args, problem):
    with pytest.raises(ConfigError, match=problem):
        CenterPoint(layout="autoware", **SMALL, **args).bundle_files()


def test_more_voxels_than_the_plugin_holds_are_refused():
    with pytest.raises(ConfigError, match="holds 256,000 voxels a layer, but max_voxels has 300,000"):
        BEVFusion(layout="autoware", max_voxels=[100_000, 300_000]).bundle_files()


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"half_borders": ["pillar_features"]}, "half_borders"),
        (
            {"input_shapes": {"input_features": {"min": [1, 32, 11], "opt": [9, 32, 11], "max": [9000, 32, 11]}}},
            "input_shapes",
        ),
    ],
)
def test_config_cannot_change_what_the_node_reads(project, options, key):
    stages = {"pts_voxel_encoder_centerpoint": options}
    project.use_shipped(DEMO, args={"layout": "autoware", "max_pillars": 9000}, stages=stages, data=ONE_SCENE)
    with pytest.raises(Exception, match=f"centerpoint.{key}: Autoware's CenterPoint node loads this graph"):
        project.make("onnx", model=DEMO)


def test_the_node_counts_the_models_cells_in_float32():
    changed = 0
    for size in (0.075, 0.1, 0.16, 0.17, 0.2, 0.24, 0.32, 0.4):
        for cells in range(64, 1500, 8):
            reach = round(cells * size / 2, 4)
            grid = VoxelGrid((-reach, -reach, -3, reach, reach, 5), (size, size, 0.2))
            stated = grid_parameters(grid)
            low, high = np.float32(stated["point_cloud_range"]).reshape(2, 3)
            assert tuple(((high - low) / np.float32(stated["voxel_size"])).astype(int)) == grid.shape
            assert stated["point_cloud_range"] == pytest.approx(grid.point_range, abs=size / 500)
            changed += tuple(stated["point_cloud_range"]) != grid.point_range
    assert changed
