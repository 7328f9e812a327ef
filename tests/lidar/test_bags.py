import json
import re
import shutil
import sqlite3
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.writer import Writer as RawMcapWriter
from PIL import Image
from scipy.spatial.transform import Rotation
from sklearn.datasets import load_sample_image

from stagecast.errors import ConfigError, DataError
from stagecast.lidar.bags.frames import BagFrames
from stagecast.lidar.nuscenes import NuScenesFrames
from stagecast.model.config import Source
from stagecast.model.samples import open_source
from tests.lidar import bags
from tests.lidar.bags import STORAGES, XYZI, XYZIRCAEDT, cloud, transform, write_bag
from tests.lidar.test_nuscenes import generate

INTRINSICS = [[500, 0, 32], [0, 510, 24], [0, 0, 1]]


def rows(seed=0, count=12):
    rng = np.random.default_rng(seed)
    return np.float32(np.column_stack([rng.uniform(-30, 30, (count, 3)), rng.integers(2, 128, count)]))


def photo():
    return np.ascontiguousarray(load_sample_image("china.jpg")[100:292:4, 100:356:4])


def clouds(count=3, topic="/points", start=0):
    return [(topic, 100 * i + 30, cloud(100 * i, rows(i))) for i in range(start, start + count)]


def drive(count=40, poses=None):
    """10 m/s along x. The poses fall between the clouds."""
    times = range(-15, 100 * count, 20) if poses is None else poses
    motion = [("/tf", time + 5, transform(time, "map", "base_link", [time / 100, 0, 0])) for time in times]
    return [*clouds(count), *motion, ("/tf_static", 0, transform(0, "base_link", "lidar", [0, 0, 2]))]


def camera(times, name="/front/image_raw", latency=60):
    """Each image is filled with its number."""
    images = [
        (name, time + latency, bags.image(time, np.full((48, 64, 3), number, np.uint8)))
        for number, time in enumerate(times)
    ]
    info = ("/front/camera_info", 0, bags.camera_info(0, INTRINSICS, (64, 48)))
    return [*images, info, ("/tf_static", 1, transform(0, "base_link", "camera", [1, 0, 2]))]


@pytest.mark.parametrize("storage", STORAGES)
def test_real_points_and_a_photo_read_back_equal(tmp_path, real_data, storage):
    points = np.fromfile(next(real_data.glob("nuscenes/key_frame/*.bin")), "<f4").reshape(-1, 5)
    records = [
        ("/points", 0, cloud(0, points, XYZIRCAEDT)),
        ("/raw", 0, bags.image(0, photo())),
        ("/raw/compressed", 0, bags.compressed(0, photo())),
    ]
    path = write_bag(tmp_path / "drive é +", records, storage)
    (frame,) = BagFrames(path)
    np.testing.assert_array_equal(frame["points"], points * [1, 1, 1, 1, 0])
    for topic in ("/raw", "raw/compressed"):
        np.testing.assert_array_equal(BagFrames(path, topic)[0]["image"], photo())


def test_any_layout_of_fields_gives_the_same_points(tmp_path):
    rng = np.random.default_rng(0)
    records = []
    for number in range(40):
        kinds = dict.fromkeys("xyz", rng.choice(["f4", "f8"])) | {"intensity": rng.choice(bags.DATATYPES)}
        kinds |= {name: rng.choice(bags.DATATYPES) for name in ("ring", "time", "t")[: rng.integers(4)]}
        order = rng.choice(["<", ">"])
        formats = {name: np.dtype(order + kind) for name, kind in kinds.items()} | {"echoes": np.dtype(("u1", 3))}
        names = rng.permutation(list(formats)).tolist()
        ends = np.cumsum([formats[name].itemsize + rng.integers(4) for name in names]).tolist()
        offsets = [end - formats[name].itemsize for name, end in zip(names, ends, strict=True)]
        fields = {"names": names, "formats": [formats[name] for name in names], "offsets": offsets}
        layout = np.dtype(fields | {"itemsize": ends[-1] + int(rng.integers(5))})
        shape = {"height": int(rng.choice([1, 3, 12])), "row_padding": int(rng.choice([0, 7]))}
        # Pairs share a log time, as under a simulator's clock.
        records.append(("/points", number // 2, cloud(number, rows(number), layout, **shape)))
    for storage in STORAGES[:3]:
        frames = BagFrames(write_bag(tmp_path / storage, records, storage))
        assert len(frames) == 40
        for number in rng.permutation(40):
            np.testing.assert_array_equal(frames[number]["points"], np.pad(rows(number), [(0, 0), (0, 1)]))


def test_empty_clouds_and_points_without_a_return(tmp_path):
    kind, content = cloud(100, rows()[:0])
    records = [
        ("/points", 0, cloud(0, np.vstack([rows(), np.full(4, np.nan)]))),
        ("/points", 100, (kind, content)),
        ("/points", 200, (kind, content | {"fields": [], "point_step": 0})),
    ]
    assert [len(frame["points"]) for frame in BagFrames(write_bag(tmp_path / "a", records))] == [12, 0, 0]


def test_image_encodings_give_what_opencv_does(tmp_path):
    rgb = photo()
    grey = photo()[..., 1]
    pairs = np.ascontiguousarray(rgb[..., :2])
    cases = [
        (bags.image(0, rgb[..., ::-1], "bgr8", row_padding=5), rgb),
        (bags.image(0, np.dstack([rgb[..., ::-1], 0 * grey]), "bgra8"), rgb),
        (bags.image(0, (rgb.astype(int) * 256 + 7).astype(">u2"), "rgb16"), rgb),
        (bags.image(0, (grey.astype(int) * 256 + 7).astype("<u2"), "mono16"), np.dstack([grey] * 3)),
        (bags.image(0, pairs, "yuv422"), cv2.cvtColor(pairs, cv2.COLOR_YUV2RGB_UYVY)),
        (bags.image(0, pairs, "yuv422_yuy2"), cv2.cvtColor(pairs, cv2.COLOR_YUV2RGB_YUY2)),
        (bags.compressed(0, rgb[..., ::-1], "rgb8; png compressed rgb8"), rgb),
        (bags.compressed(0, grey, "bayer_rggb8; png compressed "), cv2.cvtColor(grey, cv2.COLOR_BayerRGGB2RGB)),
    ]
    for pattern in ("RGGB", "BGGR", "GBRG", "GRBG"):
        expected = cv2.cvtColor(grey, getattr(cv2, f"COLOR_Bayer{pattern}2RGB"))
        cases.append((bags.image(0, grey, f"bayer_{pattern.lower()}8"), expected))
    jpeg = bags.compressed(0, rgb, "jpeg")
    cases.append((jpeg, cv2.imdecode(np.frombuffer(jpeg[1]["data"], np.uint8), cv2.IMREAD_COLOR_RGB)))
    path = write_bag(tmp_path / "a", [(f"/c{number}", 0, message) for number, (message, _) in enumerate(cases)])
    for number, (_, expected) in enumerate(cases):
        found = np.int32(BagFrames(path, f"/c{number}")[0]["image"])
        np.testing.assert_allclose(found[1:-1, 1:-1], expected[1:-1, 1:-1], atol=1, err_msg=f"case {number}")


def as_bag(root):
    """The records of a bag of the scene that the tables in `root` describe."""
    tables = {path.stem: {row["token"]: row for row in json.loads(path.read_text())} for path in root.glob("*/*.json")}

    def link(time, parent, child, row):
        return transform(
            time, parent, child, row["translation"], Rotation.from_quat(row["rotation"], scalar_first=True)
        )

    records = [("/tf_static", 0, link(0, "base_link", name, row)) for name, row in tables["calibrated_sensor"].items()]
    for row in tables["sample_data"].values():
        time = row["timestamp"] / 1000
        mount = tables["calibrated_sensor"][row["calibrated_sensor_token"]]
        records.append(("/tf", time + 3, link(time, "map", "base_link", tables["ego_pose"][row["ego_pose_token"]])))
        if mount["camera_intrinsic"]:
            pixels = np.asarray(Image.open(root / row["filename"]))
            name = mount["token"]
            info = bags.camera_info(time, mount["camera_intrinsic"], pixels.shape[1::-1], name)
            records.append((f"/{name}/image/compressed", time + 90, bags.compressed(time, pixels, frame=name)))
            records.append((f"/{name}/camera_info", time, info))
        else:
            points = np.fromfile(root / row["filename"], "<f4").reshape(-1, 5)
            records.append(("/points", time + 40, cloud(time, points, frame=f"/{mount['token']}")))
    return records


@pytest.mark.parametrize("storage", STORAGES)
def test_a_moving_scene_is_the_same_from_a_bag_and_from_tables(tmp_path, storage):
    generate(tmp_path, "annotation")
    tables = NuScenesFrames(tmp_path, sweeps=5, cameras=["CAM_BACK", "CAM_FRONT"])
    cameras = ["/back/image/compressed", "/front/image/compressed"]
    frames = BagFrames(
        write_bag(tmp_path / "drive", as_bag(tmp_path), storage), sweeps=5, own_vehicle=1, cameras=cameras
    )
    assert (len(frames), frames.notes) == (7, [])
    for expected, found in zip(tables, frames[::3], strict=True):
        for name in ("points", "images", "intrinsics", "camera_poses"):
            np.testing.assert_allclose(np.asarray(found[name]), np.asarray(expected[name]), atol=1e-5, err_msg=name)


def test_poses_between_two_transforms_are_interpolated_through_odom(tmp_path):
    """A sensor that turns steadily on its way sees a point that stands still. `map` jumps meanwhile."""
    world = np.array([[20.0, 5, 1]])
    records = []
    for time in range(-250, 1200, 330):
        turn = Rotation.from_euler("z", 2.8 + time / 1000)  # through half a turn, where quaternions change sign
        records.append(("/tf", max(time, 0), transform(time, "odom", "lidar", [time / 100, 0, 0], turn)))
        records.append(("/tf", max(time, 0), transform(time, "map", "odom", [time % 7, 0, 0])))
    for time in range(0, 1000, 100):
        seen = Rotation.from_euler("z", 2.8 + time / 1000).inv().apply(world - [time / 100, 0, 0])
        records.append(("/points", time + 50, cloud(time, np.append(seen, 9)[None])))
    path = write_bag(tmp_path / "a", records)
    points = BagFrames(path, sweeps=10)[-1]["points"].numpy()
    np.testing.assert_allclose(points[:, :3], points[[0] * 10, :3], atol=1e-4)
    np.testing.assert_allclose(points[:, 4], np.arange(10) / 10, atol=1e-7)
    assert np.ptp(BagFrames(path, sweeps=10, fixed_frame="map")[-1]["points"].numpy()[:, :2], axis=0).max() > 1


def test_images_are_matched_by_their_stamps_and_not_by_their_arrival(tmp_path):
    times = range(10, 1000, 33)
    records = drive(10) + camera(times, latency=400) + camera(times, "/front/image_rect")[:-2]
    frames = BagFrames(write_bag(tmp_path / "a", records), cameras=["/front/image_raw", "/front/image_rect"])
    for number, frame in enumerate(frames):
        nearest = np.abs(np.subtract(times, 100 * number)).argmin()
        assert [image.getpixel((0, 0))[0] for image in frame["images"]] == [nearest, nearest]
        travelled = (times[nearest] - 100 * number) / 100
        np.testing.assert_allclose(frame["camera_poses"][0, :3, 3], [1 + travelled, 0, 0], atol=1e-6)
    assert frame["intrinsics"][:, 0, 0].tolist() == [500, 250]


def test_a_camera_alone_needs_no_transform_and_gives_tensors(tmp_path):
    path = write_bag(tmp_path / "a", camera([0, 100])[:-1], "ros1")
    assert list(BagFrames(path)[1]) == ["image"]
    frame = open_source(Source(format="rosbag", path=str(path), args={"cameras": ["/front/image_raw"]}), Path())[1]
    assert frame["images"].shape == (1, 3, 48, 64)
    assert frame["intrinsics"].tolist() == [INTRINSICS]
    assert frame["camera_poses"].tolist() == [np.eye(4).tolist()]


def test_the_ends_that_other_topics_miss_are_left_out_with_a_note(tmp_path):
    frames = BagFrames(write_bag(tmp_path / "a", drive(20, poses=range(150, 1780, 20))), sweeps=3)
    assert [len(frame["points"]) for frame in frames] == [12, 24, *[36] * 14]
    assert frames.origin(0).endswith("message 2 of /points")
    assert frames.notes == ["4 frames at the ends of the recording lack a transform or an image, and are left out"]


def test_a_split_recording_is_one_and_a_pause_starts_a_scene(tmp_path):
    for name, start in (("b_9", 0), ("b_10", 2), ("b_11", 50)):
        write_bag(tmp_path / name, clouds(2, start=start), "ros1", compression="BZ2")
    frames = BagFrames(tmp_path, sweeps=3, fixed_frame="lidar")
    assert frames.scenes.tolist() == [0, 0, 0, 0, 1, 1]
    assert [len(frame["points"]) // 12 for frame in frames] == [1, 2, 3, 3, 1, 2]
    assert frames.notes == ["pauses cut the recording into 2 scenes, and no sweep crosses one"]
    write_bag(tmp_path / "another drive", clouds(), "ros1")
    with pytest.raises(DataError, match="overlap in time"):
        BagFrames(tmp_path)


def without_chunks(path):
    with path.open("rb") as source, (plain := path.with_name("plain.mcap")).open("wb") as stream:
        writer = RawMcapWriter(stream, use_chunking=False)
        channel = None
        writer.start("ros2")
        for schema, _, message in make_reader(source).iter_messages():
            channel = channel or writer.register_channel("/points", "cdr", writer.register_schema(schema.name, "", b""))
            writer.add_message(channel, message.log_time, message.data, message.log_time)
        writer.finish()
    return plain


def as_humble_writes_it(path):
    with sqlite3.connect(next(path.glob("*.db3"))) as database:
        database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3")
    return path


def without_metadata(path):
    (path / "metadata.yaml").unlink()
    return path


@pytest.mark.parametrize(
    ("storage", "compression", "change"),
    [
        ("ros1", "LZ4", Path),
        ("mcap", "STORAGE", without_metadata),
        ("mcap's own writer", None, without_chunks),
        ("sqlite", "FILE", Path),
        ("sqlite", "MESSAGE", Path),
        ("sqlite", None, as_humble_writes_it),
        ("sqlite", None, without_metadata),
    ],
)
def test_bags_as_recorders_leave_them(tmp_path, storage, compression, change):
    frames = BagFrames(change(write_bag(tmp_path / "a", clouds(), storage, compression=compression)))
    np.testing.assert_array_equal([frame["points"][:, :4] for frame in frames], [rows(0), rows(1), rows(2)])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_bag_that_is_cut_anywhere_names_its_file(tmp_path, storage):
    path = write_bag(tmp_path / "drive", clouds(30), storage)
    file = path if path.is_file() else next(path.glob("drive.*"))
    whole = file.read_bytes()
    for length in (0, *np.random.default_rng(0).integers(1, len(whole) - 1, 12)):
        file.write_bytes(whole[:length])
        with pytest.raises(DataError, match=f"^{re.escape(str(file))} is cut short"):
            list(BagFrames(path))


def test_a_database_with_messages_still_in_its_log_is_refused(tmp_path):
    path = write_bag(tmp_path / "a", clouds(), "sqlite")
    shutil.copytree(path, tmp_path / "run #2")
    with pytest.raises(DataError, match="'#' in it"):
        BagFrames(tmp_path / "run #2")
    (path / "a.db3-wal").write_bytes(b"pages")
    with pytest.raises(DataError, match=r"a\.db3 is cut short: .*a\.db3-wal"):
        BagFrames(path)


def altered(message, **changes):
    return [("/topic", 0, (message[0], message[1] | changes))]


FRONT = {"cameras": ["/front/image_raw"]}
MISTAKES = {
    "several": (lambda: clouds() + clouds(topic="/rear"), {}, "several fitting topics: /points, /rear. Name one"),
    "misspelt": (clouds, {"topic": "/point"}, "no topic /point. Did you mean '/points'"),
    "empty": (clouds, {"topic": "/silent"}, "the topic /silent is empty"),
    "only empty": (lambda: camera([0]), {}, "the topic /silent is empty"),
    "another type": (drive, {"topic": "/tf"}, "has tf2_msgs/msg/TFMessage on /tf"),
    "no /tf": (lambda: drive(poses=[]), {"sweeps": 2}, "no transform from 'lidar' to any of odom, map, world"),
    "no /tf_static": (lambda: drive()[:-1], {"sweeps": 2, "fixed_frame": "map"}, "no transform from 'lidar' to 'map'"),
    "a gap in /tf": (
        lambda: drive(poses=[*range(0, 2200, 20), *range(3500, 4000, 20)]),
        {"sweeps": 2},
        "no transform from 'base_link' to 'map' on both sides of 1700000002.200 s",
    ),
    "/tf starts late": (lambda: drive(poses=range(1500, 4000, 20)), {"sweeps": 2}, "no transform from 'base_link'"),
    "a stuck clock": (
        lambda: [("/points", time, cloud(0, rows())) for time in (0, 100)],
        {"sweeps": 2, "fixed_frame": "lidar"},
        "message 0 of /points is stamped 0.000 s before",
    ),
    "dropped images": (lambda: drive() + camera([0, 100, 3900]), FRONT, "no image on /front/image_raw .* 0.200 s away"),
    "no stamps": (
        lambda: [(topic, 9 * i, message) for i, (topic, _, message) in enumerate(camera([-bags.START // 10**6] * 2))],
        FRONT | {"sensor": "camera"},
        "the stamps on /front/image_raw are all 0",
    ),
    "no calibration": (lambda: drive() + camera([0])[:1], FRONT, "has no /front/camera_info"),
    "not calibrated": (
        lambda: [*drive(1), *camera([0]), ("/front/camera_info", 2, bags.camera_info(0, np.zeros((3, 3)), (0, 0)))],
        FRONT,
        "has no intrinsics",
    ),
    "resized images": (
        lambda: [*drive(1), *camera([0]), ("/front/camera_info", 2, bags.camera_info(0, INTRINSICS, (128, 96)))],
        FRONT,
        "the image is 64 x 48, but its intrinsics are for 128 x 96",
    ),
    "a short cloud": (lambda: altered(cloud(0, rows()), width=13), {}, "192 bytes for 13 points"),
    "Ouster": (
        lambda: altered(cloud(0, rows() * 9, np.dtype([*XYZI.descr, ("reflectivity", "<u2")]))),
        {},
        r"intensity reaches .*features: \[x, y, z, reflectivity, time\]",
    ),
    "a short image": (lambda: altered(bags.image(0, photo()), height=49), {"sensor": "camera"}, "is damaged"),
    "depth": (lambda: altered(bags.image(0, photo()), encoding="32FC1"), {"sensor": "camera"}, "'32FC1' is not read"),
    "a damaged JPEG": (
        lambda: altered(jpeg := bags.compressed(0, photo(), "jpeg"), data=jpeg[1]["data"][:-200]),
        {"topic": "/topic"},
        r"message 0 of /topic \(jpeg\) cannot be decoded: image file is truncated",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_an_error_names_the_bag_and_the_cause(tmp_path, name):
    records, options, cause = MISTAKES[name]
    path = write_bag(tmp_path / "drive", records(), "sqlite", empty=[("/silent", bags.CLOUD)])
    with pytest.raises(DataError, match=f"{re.escape(str(path))}.*{cause}"):
        list(BagFrames(path, **options))


@pytest.mark.parametrize(("kind", "library"), [("rosbag", "rosbags"), ("ply", "trimesh")])
def test_a_missing_extra_gives_its_install_command(monkeypatch, kind, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConfigError, match=rf"needs {library}.*pip install '\.\[{kind}\]'"):
        open_source(Source(format=kind, path="."), Path())
