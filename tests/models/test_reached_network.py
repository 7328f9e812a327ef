"""CenterPoint's dense network on only the cells that points can reach."""

import pytest
import torch

from stagecast.model.stages import graph_stages
from stagecast.models.centerpoint import CenterPoint
from stagecast.runtime.backends.pytorch import AcceleratedRunner, TorchRunner
from tests.support import DEVICE, on_both, with_statistics


def dense_stage(height, width, depths, strides, scales, **options):
    model = CenterPoint(
        point_range=(0, 0, 0, width, height, 1),
        voxel_size=(1, 1, 1),
        encoder_channels=(8,),
        backbone_channels=(16,) * len(depths),
        backbone_depths=depths,
        backbone_strides=strides,
        neck_channels=16,
        neck_scales=scales,
        head_channels=8,
        **options,
    )
    return graph_stages(with_statistics(model).to(DEVICE).build_stages())[-1]


@on_both
@pytest.mark.parametrize(
    ("height", "width", "depths", "strides", "scales", "head"),
    [
        (48, 12, (1, 0, 0), (1, 2, 2), (0.5, 1, 2), {}),
        (8, 56, (1, 1), (2, 2), (2, 4), {}),
        (33, 36, (1,), (3,), (1,), {}),
        (6, 40, (0,), (2,), (1,), {"tasks": [3, 4]}),
        (32, 6, (0,), (2,), (1,), {"tasks": [7], "task_kernel": 1}),
    ],
)
def test_every_cell_is_the_dense_networks_whatever_came_before(height, width, depths, strides, scales, head):
    stage = dense_stage(height, width, depths, strides, scales, **head)
    reference = TorchRunner(stage, DEVICE)
    reached = AcceleratedRunner(stage, "fp32", DEVICE)
    everywhere = (slice(None), slice(None))
    for cells in (everywhere, ([0, -1], [0, -1]), (height // 2, width // 2 + 1), ([], [])):
        canvas = torch.zeros(height, width, 8)
        canvas[cells] = 10 * torch.randn_like(canvas[cells])
        inputs = {"spatial_features": canvas.permute(2, 0, 1)[None]}
        torch.testing.assert_close(reached(inputs), reference(inputs), atol=1e-4, rtol=1e-4)


def test_it_is_not_offered_for_a_neck_that_shrinks_every_level():
    assert dense_stage(8, 8, (1,), (2,), (0.5,)).accelerated is None
