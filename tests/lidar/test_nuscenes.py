import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from stagecast.errors import DataError
from stagecast.lidar.nuscenes import NuScenesFrames


def generate(root, version):
    """Seven sweeps from a turning vehicle, every third a key frame, with a moving car and two others.

    Two cameras take each key frame's images 10 and 20 ms after it.
    """
    rng = np.random.default_rng(0)

    def pose(token, place, turn):
        rotation = Rotation.from_euler("xyz", [0.01, -0.02, turn]).as_quat(scalar_first=True)
        return {"token": token, "translation": list(map(float, place)), "rotation": rotation.tolist()}

    def chain(prefix, number, count):
        return {
            "token": f"{prefix}{number}",
            "prev": f"{prefix}{number - 1}" * (number > 0),
            "next": f"{prefix}{number + 1}" * (number < count - 1),
        }

    def label(links, kind, sample, place):
        return {
            **pose("", place, 0.7),
            **links,
            "instance_token": kind,
            "sample_token": f"s{sample}",
            "size": [2, 4.5, 1.5],
            "num_lidar_pts": 9,
        }

    kinds = ["vehicle.car", "movable_object.trafficcone", "animal"]
    tables = {
        "sensor": [{"token": "top", "channel": "LIDAR_TOP", "modality": "lidar"}],
        "calibrated_sensor": [{**pose("mount", [1, 0, 1.8], -1.57), "sensor_token": "top", "camera_intrinsic": []}],
        "ego_pose": [pose(f"p{i}", [400 + i, 1100 + 0.3 * i, 0], 0.1 * i) for i in range(7)],
        "sample": [{**chain("s", i, 3), "timestamp": 150_000 * i, "scene_token": "only"} for i in range(3)],
        "sample_data": [
            {
                **chain("d", i, 7),
                "sample_token": f"s{-(-i // 3)}",
                "ego_pose_token": f"p{i}",
                "calibrated_sensor_token": "mount",
            }
            | {"timestamp": 50_000 * i, "is_key_frame": i % 3 == 0, "filename": f"{i}+08.pcd.bin"}
            for i in range(7)
        ],
        "category": [{"token": name, "name": name} for name in kinds],
        "instance": [{"token": name, "category_token": name} for name in kinds],
        "sample_annotation": [label(chain("a", i, 3), kinds[0], i, [410 + i * i, 1105 - i, 1]) for i in range(3)]
        + [label(chain(kind, 0, 1), kind, 1, [395, 1090, 0]) for kind in kinds[1:]],
        "map": [{"token": "m", "filename": "0+08.pcd.bin", "log_tokens": []}],
        **{name: [] for name in ("attribute", "visibility", "log", "scene")},
    }
    for delay, name in enumerate(("front", "back"), start=1):
        intrinsics = [[40 * delay, 0, 16], [0, 41, 12], [0, 0, 1]]
        tables["sensor"].append({"token": name, "channel": f"CAM_{name.upper()}", "modality": "camera"})
        mount = pose(name, [delay, 0.2, 1.5], 3 * delay)
        tables["calibrated_sensor"].append(mount | {"sensor_token": name, "camera_intrinsic": intrinsics})
        for i in range(3):
            links = chain(name, i, 3)
            moment = 3 * i + delay / 5
            tables["ego_pose"].append(pose(links["token"], [400 + moment, 1100 + 0.3 * moment, 0], 0.1 * moment))
            tokens = {"sample_token": f"s{i}", "ego_pose_token": links["token"], "calibrated_sensor_token": name}
            file = {"filename": f"{name}{i}.png", "width": 32, "height": 24, "is_key_frame": True}
            tables["sample_data"].append(links | tokens | file | {"timestamp": round(50_000 * moment)})
            Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).save(root / file["filename"])
    (root / version).mkdir()
    for name, rows in tables.items():
        (root / version / f"{name}.json").write_text(json.dumps(rows))
    for i in range(7):
        rng.uniform([-4, -4, -2, 0, 0], [4, 4, 1, 255, 31], (200, 5)).astype("f4").tofile(root / f"{i}+08.pcd.bin")


@pytest.mark.parametrize("version", ["v1.0-mini", "annotation"])
def test_sweeps_and_boxes_are_the_devkits(tmp_path, version):
    devkit = pytest.importorskip("nuscenes")
    from nuscenes.utils.data_classes import LidarPointCloud

    generate(tmp_path, version)
    theirs = devkit.NuScenes(version, str(tmp_path), verbose=False)
    frames = NuScenesFrames(tmp_path, sweeps=5)
    assert [frame["labels"]["classes"].tolist() for frame in frames] == [[0], [0, 9], [0]]
    for sample, frame in zip(theirs.sample, frames, strict=True):
        cloud, lags = LidarPointCloud.from_file_multisweep(theirs, sample, "LIDAR_TOP", "LIDAR_TOP", nsweeps=5)
        np.testing.assert_allclose(frame["points"], np.vstack([cloud.points, lags]).T, atol=1e-4)
        key = theirs.get("sample_data", sample["data"]["LIDAR_TOP"])
        poses = [theirs.get(table, key[f"{table}_token"])["rotation"] for table in ("ego_pose", "calibrated_sensor")]
        to_world = Rotation.from_quat(poses[0], scalar_first=True) * Rotation.from_quat(poses[1], scalar_first=True)
        for ours, box in zip(frame["labels"]["boxes"], theirs.get_sample_data(key["token"])[1], strict=False):
            heading = box.rotation_matrix[:, 0]
            velocity = to_world.inv().apply(theirs.box_velocity(box.token))
            np.testing.assert_allclose(
                ours, [*box.center, 4.5, 2, 1.5, np.arctan2(heading[1], heading[0]), *velocity[:2]], atol=1e-4
            )


def test_as_in_mmdetection3d_a_key_frame_can_stay_whole_and_pad_a_scenes_start(tmp_path):
    generate(tmp_path, "annotation")
    plain, theirs = (
        NuScenesFrames(tmp_path, sweeps=5, keep_key_frame_whole=option, pad_empty_sweeps=option)
        for option in (False, True)
    )
    whole = [np.fromfile(tmp_path / f"{i}+08.pcd.bin", "f4").reshape(-1, 5) * [1, 1, 1, 1, 0] for i in (0, 3)]
    first, second = plain[0]["points"], plain[1]["points"]
    assert len(first) < len(whole[0])
    np.testing.assert_allclose(theirs[0]["points"], np.vstack([whole[0], *[first] * 4]))
    np.testing.assert_allclose(theirs[1]["points"], np.vstack([whole[1], second[second[:, 4] > 0]]))


def test_a_camera_sees_a_box_where_the_devkit_does(tmp_path):
    devkit = pytest.importorskip("nuscenes")
    generate(tmp_path, "annotation")
    theirs = devkit.NuScenes("annotation", str(tmp_path), verbose=False)
    for sample, frame in zip(theirs.sample, NuScenesFrames(tmp_path, cameras=["CAM_BACK", "CAM_FRONT"]), strict=True):
        for place, name in enumerate(["CAM_BACK", "CAM_FRONT"]):
            file, boxes, intrinsics = theirs.get_sample_data(sample["data"][name], box_vis_level=2)  # seen or not
            np.testing.assert_array_equal(frame["images"][place], Image.open(file))
            np.testing.assert_array_equal(frame["intrinsics"][place], intrinsics)
            centre = frame["camera_poses"][place].numpy() @ [*boxes[0].center, 1]
            np.testing.assert_allclose(centre[:3], frame["labels"]["boxes"][0, :3], atol=1e-4)


def test_scenes_are_named_and_a_frame_without_its_image_is_left_out_with_a_note(tmp_path):
    def change(table, token, **values):
        path = tmp_path / f"annotation/{table}.json"
        rows = json.loads(path.read_text())
        path.write_text(json.dumps([row | values if row["token"] == token else row for row in rows]))

    generate(tmp_path, "annotation")
    change("sample", "s2", scene_token="next")
    change("sample_data", "back1", is_valid=False)
    assert NuScenesFrames(tmp_path, cameras=["CAM_FRONT"]).scenes == ["only", "only", "next"]
    frames = NuScenesFrames(tmp_path, cameras=["CAM_BACK"])
    assert (frames.scenes, frames.notes[0][:17]) == (["only", "next"], "1 key frames lack")
    with pytest.raises(DataError, match=r"no camera 'CAM_BAK'\. Did you mean 'CAM_BACK'"):
        NuScenesFrames(tmp_path, cameras=["CAM_BAK"])


def test_several_versions_or_a_missing_sweep_are_named(tmp_path):
    for version in ("a", "b"):
        generate(tmp_path, version)
    with pytest.raises(DataError, match=r"data\.args\.version.*Valid: a, b"):
        NuScenesFrames(tmp_path)
    (tmp_path / "2+08.pcd.bin").unlink()
    with pytest.raises(DataError, match=r"2\+08\.pcd\.bin does not exist"):
        NuScenesFrames(tmp_path, "a")[1]
