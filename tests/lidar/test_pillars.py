import numpy as np
import pytest
import torch

from stagecast.lidar import pillars
from stagecast.lidar.boxes import circle_nms, rotated_iou
from stagecast.lidar.gather_kernel import gather_rows
from stagecast.lidar.grid import VoxelGrid
from stagecast.lidar.pillar_kernels import group_points
from stagecast.lidar.pillar_rows import PillarRows, pad_rows, paint_canvas, pillar_rows
from stagecast.lidar.readers import BinFrames
from stagecast.lidar.voxels import bounded_voxels
from tests.support import DEVICE, on_both

SMALL = VoxelGrid((-4.8, -3.2, -5, 4.8, 3.2, 3), (0.2, 0.2, 8))
NUSCENES = VoxelGrid((-51.2, -51.2, -5, 51.2, 51.2, 3), (0.2, 0.2, 8))


def crowded_cloud(seed):
    """Points on cell borders, outside the grid, not finite, and far more than a pillar holds."""
    torch.manual_seed(seed)
    points = torch.cat([3 * torch.randn(300, 5), 0.08 * torch.randn(500, 5), (10 * torch.randn(100, 5)).round() * 0.2])
    points[:4, seed % 5] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.nan])
    return points[torch.randperm(len(points))]


def assert_rows_match_padded(rows, points, grid, slots, decorations=6):
    expected = pillars.voxelize(points, grid, slots)
    count = len(expected.cells)
    assert int(rows.pillar_count) == count
    assert torch.equal((rows.cell_pillars >= 0).nonzero()[:, 0].cpu(), expected.cells)
    padded = pad_rows(*rows[:3], slots).cpu()
    assert torch.equal(padded[:count, :, :5], expected.points)
    torch.testing.assert_close(
        padded[:count], pillars.decorate(expected, grid)[..., : 5 + decorations], atol=3e-5, rtol=0
    )
    assert not padded[count:].any()


@pytest.mark.parametrize("seed", range(3))
def test_voxelize_keeps_the_first_points_of_each_cell(seed):
    points = crowded_cloud(seed)
    by_cell = {}
    for point in points.numpy():
        x, y, z = np.floor((point[:3] - np.float32(SMALL.origin)) / np.float32(SMALL.voxel_size))
        if np.isfinite(point).all() and 0 <= x < 48 and 0 <= y < 32 and z == 0:
            by_cell.setdefault(int(y * 48 + x), []).append(point)
    grouped = pillars.voxelize(points, SMALL, 32)
    assert grouped.cells.tolist() == sorted(by_cell)
    for padded, size, cell in zip(*grouped, strict=True):
        np.testing.assert_array_equal(padded[:size], by_cell[int(cell)][:32])


@on_both
@pytest.mark.parametrize(("seed", "slots", "decorations"), [(0, 32, 6), (3, 32, 5), (4, 20, 6)])
def test_rows_and_kernels_give_the_padded_result(seed, slots, decorations):
    points = crowded_cloud(seed)
    eager = pillar_rows(points, SMALL, slots, 600, decorations=decorations)
    for rows in (eager, PillarRows(*group_points(points.to(DEVICE), SMALL, slots, 600, decorations))):
        assert_rows_match_padded(rows, points, SMALL, slots, decorations)


@on_both
def test_over_capacity_the_true_count_comes_back():
    points = crowded_cloud(0)
    rows = PillarRows(*group_points(points.to(DEVICE), SMALL, 32, 50))
    assert (int(rows.pillar_count), int(rows.cell_pillars.max())) == (
        len(pillars.voxelize(points, SMALL, 32).cells),
        49,
    )


@on_both
def test_x_and_y_are_not_swapped():
    points = torch.tensor([[4.1, -2.3, 0, 1, 0]], device=DEVICE)  # cell x = 44, y = 4
    rows = pillar_rows(points, SMALL, 32, 9)
    features = torch.ones(1, 3, device=DEVICE)
    plain = pillars.scatter(features, pillars.voxelize(points, SMALL, 32).cells, SMALL)
    assert plain.shape == (1, 3, 32, 48)
    assert plain[0, 0].nonzero().tolist() == [[4, 44]]
    assert torch.equal(paint_canvas(features, rows.cell_pillars, SMALL), plain)
    assert torch.equal(gather_rows(features, rows.cell_pillars).t().reshape(plain.shape), plain)


@on_both
def test_the_benchmark_frame_has_its_known_pillars(real_data):
    points = BinFrames(real_data / "nuscenes/ten_sweeps")[0]["points"]
    grouped = pillars.voxelize(points.to(DEVICE), NUSCENES, 33)
    assert (len(points), len(grouped.cells), int((grouped.sizes > 32).sum())) == (271_156, 30_059, 1_336)
    fine = VoxelGrid((-54, -54, -5, 54, 54, 3), (0.075, 0.075, 0.2))
    assert int(bounded_voxels(points.to(DEVICE), fine, 10, 160_000).voxel_count) == 105_086
    assert_rows_match_padded(pillar_rows(points.to(DEVICE), NUSCENES, 32, 40_000), points, NUSCENES, 32)


@pytest.mark.parametrize("count", [0, 1, 30, 300])
def test_circle_nms_is_the_greedy_one(count):
    centers = 10 * torch.rand(count, 2)
    kept = []
    for index, center in enumerate(centers):
        if all((center - centers[other]).norm() > 1 for other in kept):
            kept.append(index)
    assert circle_nms(centers, 1.0).nonzero()[:, 0].tolist() == kept


@pytest.mark.parametrize(
    ("other", "shared"),
    [
        ((0, 0, 4, 2, 0), 8),
        ((0, 0, 4, 2, torch.pi), 8),
        ((0, 0, 4, 2, torch.pi / 2), 4),
        ((1, 0, 4, 2, 0), 6),  # two pairs of edges coincide
        ((4, 0, 4, 2, 0), 0),
        ((0.5, 0.1, 1, 0.5, 1), 0.5),
        ((2, 0, 2**0.5, 2**0.5, torch.pi / 4), 1),
        ((2, 1, 2 * 2**0.5, 0.1, torch.pi / 4), 0.1 * 2**0.5 - 0.05**2),  # a strip through a corner
        ((30, 9, 4, 2, 1), 0),
    ],
)
@pytest.mark.parametrize("turn", [0, 0.7])
def test_the_rotated_iou_with_a_box_of_4_by_2(other, shared, turn):
    x, y, length, width, yaw = other
    center = complex(x, y) * np.exp(1j * turn)
    boxes = torch.tensor([[0, 0, 0, 4, 2, 1, turn], [center.real, center.imag, 5, length, width, 1, yaw + turn]])
    iou = shared / (8 + length * width - shared)
    torch.testing.assert_close(rotated_iou(boxes.float()), torch.tensor([[1, iou], [iou, 1]]), atol=1e-5, rtol=0)
