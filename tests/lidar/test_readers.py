import json

import numpy as np
import pytest
import torch
from pypcd4 import Encoding, PointCloud

from stagecast.errors import DataError
from stagecast.lidar.kitti import KittiFrames
from stagecast.lidar.readers import BinFrames, NpyFrames, NpzFrames, PcdFrames
from stagecast.lidar.simulator import SimulatedScenes
from tests.lidar.boxes import points_in_boxes

CALIBRATION = "R0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0\n"
LABELS = "Car 0 0 0 0 0 0 0 1.5 1.8 4.2 -3 1.7 20 0\nDontCare -1 -1 -10 0 0 0 0 -1 -1 -1 -1000 -1000 -1000 -10\n"


def cloud():
    return SimulatedScenes()[0]["points"][::50][:400].numpy()


def test_bin_files_read_back_without_their_nan_points(tmp_path):
    np.vstack([cloud(), np.full((1, 5), np.nan, "f4")]).tofile(tmp_path / "é +.bin")
    (tmp_path / "._resource fork.bin").write_bytes(b"abc")
    (tmp_path / "empty.bin").touch()
    empty, frame = BinFrames(tmp_path)
    assert empty["points"].shape == (0, 5)
    np.testing.assert_array_equal(frame["points"], cloud())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda rows: rows.tobytes()[:-3], "cut short"),
        (lambda rows: rows[:, :4].tobytes(), "another number of columns"),
        (lambda rows: np.float32([*rows.T[:4], np.arange(400) % 32]).T.tobytes(), "laser's ring"),
        (lambda rows: (rows / np.float32([1, 1, 1, 255, 1])).tobytes(), "intensity_max to 1"),
        (lambda rows: (rows * np.float32([1, 1, 1, 255, 1])).tobytes(), "intensity reaches"),
    ],
)
def test_a_file_that_would_be_misread_names_the_cause(tmp_path, content, message):
    (tmp_path / "a.bin").write_bytes(content(cloud()))
    with pytest.raises(DataError, match=f"a.bin: .*{message}"):
        BinFrames(tmp_path)[0]


def kitti(project, labels):
    project.write("calib/0.txt", CALIBRATION)
    project.write("label_2/0.txt", "").write_bytes(labels.encode())
    np.float32([[20, 3, -1, 0.5]]).tofile(project.write("velodyne/0.bin", ""))
    return KittiFrames(project.folder)[0]


@pytest.mark.parametrize("labels", [LABELS, "\ufeff\r\n" + LABELS.replace("\n", " \r\n\r\n").replace(" 1.5", "\t1.5")])
def test_kitti_boxes_arrive_in_the_lidar_frame(project, labels):
    sample = kitti(project, labels)
    assert sample["points"].tolist() == [[20, 3, -1, 127.5, 0]]
    expected = torch.tensor([[20, 3, -0.95, 4.2, 1.8, 1.5, -torch.pi / 2, torch.nan, torch.nan]])
    torch.testing.assert_close(sample["labels"]["boxes"], expected, equal_nan=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("1.5", "1,5", "decimal point"), ("Car", "car", "Did you mean 'Car'"), (" 20 0", "", "expected 14")],
)
def test_a_bad_kitti_label_names_its_line(project, old, new, message):
    with pytest.raises(DataError, match=f"0.txt, line 1: .*{message}"):
        kitti(project, LABELS.replace(old, new))


def test_real_kitti_has_its_known_values(real_data):
    frames = KittiFrames(real_data / "kitti")
    assert len(frames) == 39
    assert sum(len(frame["labels"]["boxes"]) for frame in frames) == 264  # and one Misc
    assert int(points_in_boxes(frames[0]["points"], frames[0]["labels"]["boxes"]).sum()) == 377


def test_a_real_key_frame_needs_its_ring_named(real_data):
    folder = real_data / "nuscenes/key_frame"
    with pytest.raises(DataError, match="ring"):
        BinFrames(folder)[0]
    points = BinFrames(folder, ["x", "y", "z", "intensity", "ring"])[0]["points"]
    assert points.shape == (34_688, 5)
    assert not points[:, 4].any()
    boxes = torch.tensor([each["box"] for each in json.loads(next(folder.glob("*.json")).read_text())["boxes"]])
    assert (len(boxes), int(points_in_boxes(points, boxes).sum())) == (69, 994)


def test_simulated_scenes_are_seeded_and_their_boxes_hold_points():
    scenes = SimulatedScenes(frames=3, seed=7, sweeps=1)
    assert torch.equal(scenes[2]["points"], SimulatedScenes(frames=9, seed=7, sweeps=1)[2]["points"])
    assert not torch.equal(scenes[1]["points"][:100], scenes[2]["points"][:100])
    boxes = [scene["labels"]["boxes"] + torch.tensor([0, 0, 0, 0.2, 0.2, 0.2, 0, 0, 0]) for scene in scenes]
    for scene, widened in zip(scenes, boxes, strict=True):
        assert points_in_boxes(scene["points"], widened).sum(dim=1).min() >= 5
    assert 0 < torch.cat(boxes)[:, 7].isnan().float().mean() < 0.3


def save_pcd(encoding):
    names = ("x", "y", "z", "intensity", "time")
    return lambda path, rows: PointCloud.from_points(rows, names, [np.float32] * 5).save(path, encoding)


@pytest.mark.parametrize(
    ("reader", "save"),
    [
        (NpyFrames, lambda path, rows: np.save(path, rows.astype(">f8"))),
        (NpzFrames, lambda path, rows: np.savez_compressed(path, pose=np.eye(4), points=rows)),
        *(
            (PcdFrames, save_pcd(encoding))
            for encoding in (Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED)
        ),
    ],
)
def test_other_formats_give_the_same_points_and_refuse_a_cut_file(tmp_path, reader, save):
    save(path := tmp_path / f"frame{reader.suffix}", np.vstack([cloud(), np.full((1, 5), np.nan, "f4")]))
    np.testing.assert_allclose(reader(tmp_path)[0]["points"], cloud(), atol=1e-6)
    with pytest.raises(DataError, match="the model takes 'ring'"):
        reader(tmp_path, features=["x", "ring"])[0]
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(DataError, match=r"frame\."):
        reader(tmp_path)[0]


def test_real_pcd_files_have_the_points_that_their_headers_say(real_data):
    for path in (real_data / "pcd").rglob("*.pcd"):
        frames = PcdFrames(path, features=["x", "y", "z"])
        if "invalid" in path.name:
            with pytest.raises(DataError, match="not a valid PCD file"):
                frames[0]
        else:
            assert frames[0]["points"].shape == (int(path.read_bytes().partition(b"POINTS")[2].split()[0]), 3)
