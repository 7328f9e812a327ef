"""Bags for the tests. A message is a dict, which rosbags and MCAP's own library each encode."""

import io
from functools import cache

import numpy as np
from mcap.writer import CompressionType
from mcap_ros2.writer import Writer as McapWriter
from numpy.lib import recfunctions
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

CLOUD, IMAGE, COMPRESSED, INFO = (
    f"sensor_msgs/msg/{name}" for name in ("PointCloud2", "Image", "CompressedImage", "CameraInfo")
)
TF = "tf2_msgs/msg/TFMessage"
START, MILLISECOND = 1_700_000_000 * 10**9, 10**6
STORAGES = ("ros1", "sqlite", "mcap", "mcap's own writer")
DATATYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"]
XYZI = np.dtype([(name, "<f4") for name in ("x", "y", "z", "intensity")])
# As in autoware_point_types.
XYZIRCAEDT = np.dtype(
    [
        *((name, "<f4") for name in "xyz"),
        *(("intensity", "u1"), ("return_type", "u1"), ("channel", "<u2")),
        *((name, "<f4") for name in ("azimuth", "elevation", "distance")),
        ("time_stamp", "<u4"),
    ]
)


def header(milliseconds, frame):
    seconds, nanoseconds = divmod(START + round(milliseconds * MILLISECOND), 10**9)
    return {"stamp": {"sec": seconds, "nanosec": nanoseconds}, "frame_id": frame}


def cloud(milliseconds, points, layout=XYZI, frame="lidar", height=1, row_padding=0):
    """`points` are rows of x, y, z and intensity. The layout's other bytes hold noise."""
    noise = np.random.default_rng(0).integers(0, 64, len(points) * layout.itemsize, np.uint8)
    rows = noise.view(layout)
    rows[list(XYZI.names)] = recfunctions.unstructured_to_structured(np.float32(points)[:, :4], XYZI)
    data = np.pad(noise.reshape(height, -1), [(0, 0), (0, row_padding)])
    fields = [
        {"name": name, "offset": offset, "datatype": DATATYPES.index(kind.base.str[1:]) + 1, "count": count}
        for name, (kind, offset) in layout.fields.items()
        for count in [kind.itemsize // kind.base.itemsize]
    ]
    return CLOUD, {
        "header": header(milliseconds, frame),
        **{"height": height, "width": len(points) // height, "fields": fields},
        **{"is_bigendian": layout["x"].byteorder == ">", "point_step": layout.itemsize, "row_step": data.shape[1]},
        "data": data.tobytes(),
    }


def image(milliseconds, pixels, encoding="rgb8", frame="camera", row_padding=0):
    data = np.pad(np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1), [(0, 0), (0, row_padding)])
    return IMAGE, {
        "header": header(milliseconds, frame),
        **{"height": pixels.shape[0], "width": pixels.shape[1], "encoding": encoding},
        **{"is_bigendian": int(pixels.dtype.byteorder == ">"), "step": data.shape[1], "data": data.tobytes()},
    }


def compressed(milliseconds, pixels, form="rgb8; png compressed bgr8", frame="camera"):
    stream = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(stream, "JPEG" if "jpeg" in form else "PNG")
    return COMPRESSED, {"header": header(milliseconds, frame), "format": form, "data": stream.getvalue()}


def camera_info(milliseconds, intrinsics, size, frame="camera"):
    """Its projection has half the focal length, as after a rectification that keeps every pixel."""
    projection = np.column_stack([np.multiply(intrinsics, [0.5, 0.5, 1]), np.zeros(3)])
    matrices = {"k": np.float64(intrinsics), "r": np.eye(3), "p": projection}
    lists = {name: matrix.ravel().tolist() for name, matrix in matrices.items()}
    return INFO, {"header": header(milliseconds, frame), "width": size[0], "height": size[1], **lists}


def transform(milliseconds, parent, child, place=(0, 0, 0), turn=None):
    rotation = dict(zip("xyzw", (Rotation.identity() if turn is None else turn).as_quat().tolist(), strict=True))
    pose = {"translation": dict(zip("xyz", map(float, place), strict=True)), "rotation": rotation}
    return TF, {"transforms": [{"header": header(milliseconds, parent), "child_frame_id": child, "transform": pose}]}


@cache
def typestore(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_JAZZY)
    if is_ros1:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TF))
    return store


def as_object(store, kind, content):
    def value(shape, detail, given):
        if shape == Nodetype.NAME:
            return as_object(store, detail, given or {})
        if shape == Nodetype.BASE:
            return given or ("" if detail[0] == "string" else 0)
        if detail[0][0] == Nodetype.NAME:
            return [as_object(store, detail[0][1], each) for each in given]
        return np.frombuffer(given, np.uint8) if isinstance(given, bytes) else np.float64(given or [])

    fields = store.fielddefs[kind][1]
    return store.types[kind](**{name: value(*field, content.get(name.lower())) for name, field in fields})


def write_bag(path, records, storage="mcap", empty=(), compression=None):
    """`records` are (topic, log time in milliseconds, message), and `empty` holds (topic, type). Returns its path."""
    if isinstance(records, list):
        records = sorted(records, key=lambda record: record[1])
    records = ((topic, START + round(time * MILLISECOND), *message) for topic, time, message in records)
    if storage == "mcap's own writer":
        return _write_with_mcap(path.with_suffix(".mcap"), records)
    is_ros1 = storage == "ros1"
    store = typestore(is_ros1)
    if is_ros1:
        path = path.with_suffix(".bag")
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if storage == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        writer.set_compression(rosbag2.CompressionMode[compression or "NONE"], rosbag2.CompressionFormat.ZSTD)
    encode = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    with writer:
        connect = cache(lambda topic, kind: writer.add_connection(topic, kind, typestore=store))
        for topic, kind in empty:
            connect(topic, kind)
        for topic, time, kind, content in records:
            writer.write(connect(topic, kind), time, encode(as_object(store, kind, content), kind))
    return path


def _write_with_mcap(path, records):
    with path.open("wb") as stream, McapWriter(stream, chunk_size=4096, compression=CompressionType.LZ4) as writer:
        schema = cache(lambda kind: writer.register_msgdef(kind, typestore(False).generate_msgdef(kind, 2)[0]))
        for topic, time, kind, content in records:
            writer.write_message(topic, schema(kind), content, time, time)
    return path
