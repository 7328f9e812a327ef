"""The readers and tasks that this package adds to config."""

from pydantic import BaseModel, PositiveFloat

from stagecast.model.extensions import Extension


class PointOptions(BaseModel):
    """The keys that may stand beside `data.format`. `columns.PointLayout` explains them."""

    columns: list[str] | None = None
    features: list[str] | None = None
    intensity_max: PositiveFloat | None = None
    model_intensity_max: PositiveFloat | None = None


EXTENSION = Extension(
    readers={
        "bin": "stagecast.lidar.readers:BinFrames",
        "pcd": "stagecast.lidar.readers:PcdFrames",
        "ply": "stagecast.lidar.readers:PlyFrames",
        "npy": "stagecast.lidar.readers:NpyFrames",
        "npz": "stagecast.lidar.readers:NpzFrames",
        "kitti": "stagecast.lidar.kitti:KittiFrames",
        "nuscenes": "stagecast.lidar.nuscenes:NuScenesFrames",
        "rosbag": "stagecast.lidar.bags.frames:BagFrames",
    },
    reader_options=PointOptions,
    libraries={"rosbag": "rosbags", "ply": "trimesh"},
    adapters={"spconv": "stagecast.lidar.spconv_on_cpu:use_native_algorithm"},
    tasks={
        "detection3d": "stagecast.lidar.detection:Detection3D",
        "point_segmentation": "stagecast.lidar.segmentation:PointSegmentation",
    },
)
