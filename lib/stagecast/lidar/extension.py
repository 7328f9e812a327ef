"""The readers and tasks that this package adds to config."""

from pydantic import BaseModel, PositiveFloat

from stagecast.model.extensions import Extension


class PointOptions(BaseModel):
    columns: list[str] | None = None
    features: list[str] | None = None
    intensity_max: PositiveFloat | None = None


EXTENSION = Extension(
    readers={
        "bin": "stagecast.lidar.readers:BinFrames",
        "pcd": "stagecast.lidar.readers:PcdFrames",
        "npy": "stagecast.lidar.readers:NpyFrames",
        "npz": "stagecast.lidar.readers:NpzFrames",
        "kitti": "stagecast.lidar.kitti:KittiFrames",
        "nuscenes": "stagecast.lidar.nuscenes:NuScenesFrames",
    },
    reader_options=PointOptions,
    tasks={
        "detection3d": "stagecast.lidar.detection:Detection3D",
        "point_segmentation": "stagecast.lidar.segmentation:PointSegmentation",
    },
)
