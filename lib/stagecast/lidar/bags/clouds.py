"""PointCloud2 messages of any layout, as columns."""

from typing import Any

import numpy as np

from stagecast.errors import DataError
from stagecast.lidar.columns import Columns, check_count

CLOUD = "sensor_msgs/msg/PointCloud2"
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 8: "f8", 9: "i8", 10: "u8", 11: "u1"}


def cloud_columns(cloud: Any, origin: str) -> Columns:
    """A field of several values gives a column for each, named as in a PCD file."""
    count = cloud.height * cloud.width
    check_count(origin, count)
    # Many drivers leave row_step at 0 or at a stale value, and nothing reads it in a cloud without padded rows.
    is_packed = len(cloud.data) == count * cloud.point_step
    row_step = cloud.width * cloud.point_step if is_packed else cloud.row_step
    if row_step < cloud.width * cloud.point_step or len(cloud.data) != cloud.height * row_step:
        raise DataError(
            f"{origin} has {len(cloud.data):,} bytes for {count:,} points of {cloud.point_step}. Check its publisher."
        )
    columns = {}
    for field in cloud.fields:
        if field.name == "_":  # padding
            continue
        if field.datatype not in _TYPES:
            raise DataError(f"{origin}: the field '{field.name}' has the unknown datatype {field.datatype}.")
        kind = np.dtype((">" if cloud.is_bigendian else "<") + _TYPES[field.datatype])
        length = max(field.count, 1)  # PCL takes 0 for 1
        if count and field.offset + length * kind.itemsize > cloud.point_step:
            raise DataError(f"{origin}: the field '{field.name}' ends outside its point of {cloud.point_step} bytes.")
        for place in range(length):
            name = field.name if length == 1 else f"{field.name}__{place:04}"
            offset = field.offset + place * kind.itemsize if count else 0
            rows = np.ndarray((cloud.height, cloud.width), kind, cloud.data, offset, (row_step, cloud.point_step))
            columns[name] = rows.reshape(-1)
    return columns
