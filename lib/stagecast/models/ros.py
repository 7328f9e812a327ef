"""What the parameter files of Autoware's nodes share."""

from typing import Any

import numpy as np
import yaml

from stagecast.lidar.grid import VoxelGrid

# If a node ever builds an engine itself, any other value lets TensorRT drop the graph's fp32 islands.
STRONG_TYPING = {"trt_precision": "strongly-typed"}


def grid_parameters(grid: VoxelGrid) -> dict[str, list[float]]:
    """The nodes count cells in float32 and round down. Where that loses one, the upper bound is raised a little."""
    low, high = np.array(grid.point_range, np.float32).reshape(2, 3)
    upper = [float(value) for value in grid.point_range[3:]]
    for axis, (size, cells) in enumerate(zip(grid.voxel_size, grid.shape, strict=True)):
        if (high[axis] - low[axis]) / np.float32(size) < cells:
            upper[axis] = round(grid.point_range[axis] + (cells + 0.001) * size, 6)
    return {"point_cloud_range": [*map(float, grid.origin), *upper], "voxel_size": list(map(float, grid.voxel_size))}


def parameter_file(parameters: dict[str, Any]) -> str:
    class WithoutAliases(yaml.SafeDumper):  # ROS's parser refuses them
        def ignore_aliases(self, data: object) -> bool:
            return True

    content = {"/**": {"ros__parameters": STRONG_TYPING | parameters}}
    return yaml.dump(content, Dumper=WithoutAliases, default_flow_style=None, sort_keys=False)
