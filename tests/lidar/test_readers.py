import json

import numpy as np
import pytest
import torch
import trimesh
from pypcd4 import Encoding, PointCloud

from stagecast.errors import DataError
from stagecast.lidar.kitti import KittiFrames
from stagecast.lidar.readers import BinFrames, NpyFrames, NpzFrames, PcdFrames, PlyFrames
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


def save_ply(encoding):
    def save(path, rows):
        properties = {"scalar_Intensity": rows[:, 3], "time": rows[:, 4]}
        mesh = trimesh.Trimesh(rows[:, :3], [[0, 1, 2]], vertex_attributes=properties, process=False)
        mesh.export(path, encoding=encoding)

    return save


@pytest.mark.parametrize(
    ("reader", "save"),
    [
        *((PlyFrames, save_ply(encoding)) for encoding in ("ascii", "binary")),
        (NpyFrames, lambda path, rows: np.save(path, rows.astype(">f8"))),
        (NpzFrames, lambda path, rows: np.savez_compressed(path, pose=np.eye(4), points=rows)),
        *(
            (PcdFrames, save_pcd(encoding))
            for encoding in (Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED)
        ),
    ],
)
def test_other_formats_give_the_same_points_and_refuse_a_cut_file(tmp_path, reader, save):
    path = tmp_path / f"frame{reader.suffix}"
    save(path, np.vstack([cloud(), np.full((1, 5), np.nan, "f4")]))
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


def test_real_points_read_back_equal_from_pcd_and_ply(tmp_path, real_data):
    rows = BinFrames(real_data / "nuscenes/ten_sweeps")[0]["points"].numpy()
    for reader, save in ((PcdFrames, save_pcd(Encoding.BINARY_COMPRESSED)), (PlyFrames, save_ply("binary"))):
        save(tmp_path / f"frame{reader.suffix}", rows)
        np.testing.assert_array_equal(reader(tmp_path)[0]["points"], rows)


def test_a_pcd_file_with_padding_of_any_length_reads_as_a_clean_one(tmp_path):
    """PCL writes the gaps of a ROS message as fields named `_`, also where a gap is 0 bytes long."""
    rng = np.random.default_rng(0)
    rows = cloud()[:20]
    fields = "x y z _ intensity _ timestamp _ ring _"
    kinds = ["f4", "f4", "f4", "u1", "f4", "u1", "f8", "u1", "u2", "u1"]
    for gaps in ([4, 0, 6, 12], *rng.integers(0, 3, (10, 4))):
        counts = [1, 1, 1, gaps[0], 1, gaps[1], 1, gaps[2], 1, gaps[3]]
        data = np.ones(20, [(f"f{i}", *each) for i, each in enumerate(zip(kinds, zip(counts), strict=True))])
        for field, column in zip(("f0", "f1", "f2", "f4"), rows.T, strict=False):
            data[field][:, 0] = column
        header = (
            f"# .PCD v0.7\nVERSION 0.7\nFIELDS {fields}\nSIZE 4 4 4 1 4 1 8 1 2 1\nTYPE F F F U F U F U U U\n"
            f"COUNT {' '.join(map(str, counts))}\nWIDTH 20\nHEIGHT 1\nPOINTS 20\nDATA binary\n"
        )
        (tmp_path / "a.pcd").write_bytes(header.encode() + data.tobytes())
        np.testing.assert_array_equal(PcdFrames(tmp_path)[0]["points"][:, :4], rows[:, :4])
    renamed = PcdFrames(tmp_path, ["y", "x", "z", "intensity", "stamp", "ring"])
    np.testing.assert_array_equal(renamed[0]["points"][:, 0], rows[:, 1])


def test_an_old_or_edited_pcd_header_is_read_and_a_wrong_one_is_explained(tmp_path):
    text = "\ufeffVERSION .5\r\nFIELDS x y z\r\nSIZE 4 4 4\r\nTYPE F F F\r\nWIDTH 1\r\nHEIGHT 2\r\nDATA ascii\r\n"
    (tmp_path / "a.pcd").write_text(text + "1\t2  3 \r\n\r\n 4 5 6")
    frames = PcdFrames(tmp_path, features=["x", "y", "z"])
    assert frames[0]["points"].tolist() == [[1, 2, 3], [4, 5, 6]]
    for old, new, cause in (("F F F", "F F D", "TYPE has 'D'"), ("4 4 4", "4 4", "differ in length")):
        (tmp_path / "a.pcd").write_text(text.replace(old, new))
        with pytest.raises(DataError, match=f"a.pcd is .*not a valid PCD file: .*{cause}"):
            frames[0]


def test_a_model_that_takes_0_to_1_gets_intensity_as_stored_or_rescaled(tmp_path):
    rows = cloud() / np.float32([1, 1, 1, 255, 1])
    rows.tofile(tmp_path / "unit.bin")
    cloud().tofile(tmp_path / "bytes.bin")
    np.testing.assert_array_equal(BinFrames(tmp_path / "unit.bin", model_intensity_max=1)[0]["points"], rows)
    rescaled = BinFrames(tmp_path / "bytes.bin", intensity_max=255, model_intensity_max=1)
    np.testing.assert_allclose(rescaled[0]["points"], rows, rtol=1e-6)
    with pytest.raises(DataError, match="intensity reaches"):
        BinFrames(tmp_path / "bytes.bin", model_intensity_max=1)[0]
    (tmp_path / "velodyne").mkdir()
    rows[:, :4].tofile(tmp_path / "velodyne/0.bin")
    np.testing.assert_array_equal(KittiFrames(tmp_path, model_intensity_max=1)[0]["points"][:, 3], rows[:, 3])
