import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from stagecast.errors import DataError
from stagecast.lidar.nuscenes import NuScenesFrames


def generate(root, version):
    """Seven sweeps from a turning vehicle, every third a key frame, with a moving car and two others."""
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
        "sample": [{**chain("s", i, 3), "timestamp": 150_000 * i} for i in range(3)],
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
    theirs, frames = devkit.NuScenes(version, str(tmp_path), verbose=False), NuScenesFrames(tmp_path, sweeps=5)
    assert [frame["labels"]["classes"].tolist() for frame in frames] == [[0], [0, 9], [0]]
    for sample, frame in zip(theirs.sample, frames, strict=True):
        cloud, lags = LidarPointCloud.from_file_multisweep(theirs, sample, "LIDAR_TOP", "LIDAR_TOP", nsweeps=5)
        np.testing.assert_allclose(frame["points"], np.vstack([cloud.points, lags]).T, atol=1e-4)
        key = theirs.get("sample_data", sample["data"]["LIDAR_TOP"])
        poses = [theirs.get(table, key[f"{table}_token"])["rotation"] for table in ("ego_pose", "calibrated_sensor")]
        to_world = Rotation.from_quat(poses[0], scalar_first=True) * Rotation.from_quat(poses[1], scalar_first=True)
        for ours, box in zip(frame["labels"]["boxes"], theirs.get_sample_data(key["token"])[1], strict=False):
            heading, velocity = box.rotation_matrix[:, 0], to_world.inv().apply(theirs.box_velocity(box.token))
            np.testing.assert_allclose(
                ours, [*box.center, 4.5, 2, 1.5, np.arctan2(heading[1], heading[0]), *velocity[:2]], atol=1e-4
            )


def test_several_versions_or_a_missing_sweep_are_named(tmp_path):
    for version in ("a", "b"):
        generate(tmp_path, version)
    with pytest.raises(DataError, match=r"data\.args\.version.*Valid: a, b"):
        NuScenesFrames(tmp_path)
    (tmp_path / "2+08.pcd.bin").unlink()
    with pytest.raises(DataError, match=r"2\+08\.pcd\.bin does not exist"):
        NuScenesFrames(tmp_path, "a")[1]
