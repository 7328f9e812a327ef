"""Bags and photos, from one YAML file to predictions."""

import json
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import apsw
import numpy as np
import pytest
import torch
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from PIL import Image

from stagecast.cli.arguments import build_parser
from stagecast.cli.predict import predict
from stagecast.cli.recordings import open_recordings
from stagecast.errors import StagecastError
from stagecast.lidar.bags.frames import BagFrames
from stagecast.lidar.bags.markers import writing_markers
from stagecast.lidar.segmentation import PointSegmentation
from stagecast.lidar.simulator import SimulatedScenes
from stagecast.model.config import Source
from stagecast.model.samples import open_source
from stagecast.workflow.job_record import read_records
from stagecast.workflow.watcher import ANYWHERE, Watcher
from tests.lidar import bags
from tests.lidar.test_bags import clouds, drive, photo, rows
from tests.lidar.test_nuscenes import generate
from tests.lidar.test_readers import save_ply
from tests.support import assert_good

DEMO = "centerpoint_demo"
FINDER = '''
import torch

class Finder(torch.nn.Module):
    """One of its two queries sees a kite in the middle of any image."""

    classes = ("<b>kite</b>", "dog")

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 14, 8, 8)
        self.register_buffer("prior", torch.tensor([[5, 0, 0, 0.5, 0.5, 0.5, 0.5], [0, 0, 5, 0.2, 0.2, 0.1, 0.1]]))

    def forward(self, image):
        queries = self.prior + self.layer(image).mean(dim=(2, 3)).view(1, 2, 7) / 1000
        return {"logits": queries[..., :3], "pred_boxes": queries[..., 3:]}

def prepare(image):
    return image.resize((32, 24))
'''
UNWATCHED = """
from pathlib import Path
from stagecast.model.config import Source
from stagecast.model.samples import open_source
from stagecast.workflow.watcher import Watcher

watcher = Watcher(Path())
with watcher.active(), watcher.watching("data"):
    open_source(Source(format="rosbag", path="a"), Path())[0]
    open_source(Source(format="ply", path="a.ply"), Path())[0]
found = watcher.dependencies("data")
print([name for name in found.files if name.endswith((".db3", ".ply"))], found.unwatched)
"""


def messages_in(path):
    """As MCAP's own library decodes them, from the definitions in the file."""
    with Path(path).open("rb") as stream:
        decoded = make_reader(stream, decoder_factories=[DecoderFactory()]).iter_decoded_messages()
        return [(channel.topic, record.log_time, message) for _, channel, record, message in decoded]


def changes_after(read, change):
    """What the watcher finds, where no group is watched, as when `auto` reads frames."""
    watcher = Watcher(Path())
    with watcher.active():
        read()
    found = watcher.dependencies(ANYWHERE)
    assert not found.changes(Path())
    change()
    return found.changes(Path())


@pytest.mark.parametrize(("storage", "file"), [("ros1", "a.bag"), ("mcap", "a/a.mcap"), ("sqlite", "a/a.db3")])
def test_a_changed_bag_is_noticed(project, storage, file):
    def change():
        Path("new").mkdir()
        bags.write_bag(Path("new/a"), clouds(start=1), storage)
        shutil.copy(Path("new", file), file)

    path = bags.write_bag(Path("a"), clouds(), storage)
    assert changes_after(lambda: BagFrames(path)[0], change) == [file]


def test_no_reader_makes_a_model_be_planned_on_every_run(project):
    """In a new process, where the readers' libraries are first imported while they are watched."""
    bags.write_bag(Path("a"), clouds(), "sqlite")
    save_ply("binary")(Path("a.ply"), np.pad(rows(), [(0, 0), (0, 1)]))
    result = subprocess.run([sys.executable, "-c", UNWATCHED], capture_output=True, text=True)
    assert result.stdout == "['a.ply', 'a/a.db3'] []\n", result.stderr


def test_a_database_that_apsw_opens_is_noticed(project):
    project.write("notes.db", "")
    assert changes_after(lambda: apsw.Connection("notes.db").close(), lambda: project.write("notes.db", "other")) == [
        "notes.db"
    ]


def test_the_demo_deploys_on_a_bag_and_predict_marks_its_boxes(project):
    scenes = SimulatedScenes(frames=3, seed=4, sweeps=1)
    records = [
        ("/points", 100 * i + 7, bags.cloud(100 * i, scene["points"].numpy(), bags.XYZIRCAEDT))
        for i, scene in enumerate(scenes)
    ]
    bags.write_bag(Path("drive"), records, "sqlite")
    data = {"format": "rosbag", "path": "drive/", "sequence": True}
    assert_good(project.use_shipped(DEMO, precisions=["fp16"], data=data, onnx={"dynamo": False}).deploy(DEMO))

    bags.write_bag(Path("old"), [*records, ("/rear", 0, bags.cloud(0, np.zeros((0, 4))))], "ros1")
    with pytest.raises(StagecastError, match=r"/points, /rear\. Name one in --topic"):
        list(predict(DEMO, [Path("old.bag")], None, "onnx", Path("out")))
    arguments = build_parser().parse_args(["predict", DEMO, "old.bag", "--output", "out", "--arg", "topic=/points"])
    arguments.handler(arguments)
    written = messages_in("out/old.markers.mcap")
    assert [each[:2] for each in written] == [("/stagecast/markers", bags.START + 10**6 * t) for t in (7, 107, 207)]
    clearing, cube, text, *others = written[2][2].markers
    best, *_ = listed = json.loads(Path("out/old/000002.json").read_text())
    assert (clearing.action, cube.type, text.type, len(others)) == (3, 1, 9, 2 * len(listed) - 2)
    assert (cube.header.frame_id, cube.header.stamp.nanosec) == ("lidar", 200_000_000)
    place, size, turn = cube.pose.position, cube.scale, cube.pose.orientation
    box = [place.x, place.y, place.z, size.x, size.y, size.z, 2 * np.arctan2(turn.z, turn.w)]
    np.testing.assert_allclose(box, best["box"][:7], atol=1e-6)
    assert text.text == f"{best['class']} {best['score']:.2f}"
    assert np.linalg.norm(scenes[2]["labels"]["boxes"][:, :2].numpy() - box[:2], axis=1).min() < 0.5

    project.write("out/drive.markers.mcap", "mine")
    for output, message in (("out", "drive.markers.mcap is in the way"), ("drive", "holds frames")):
        with pytest.raises(StagecastError, match=message):
            list(predict(DEMO, [Path("drive")], None, "onnx", Path(output)))
    assert Path("out/drive.markers.mcap").read_text() == "mine"


def test_a_detector_deploys_on_photos_and_predicts_on_a_camera(project):
    project.write("finder.py", FINDER)
    for name in ("photos/day/1.jpg", "photos/night/1.png"):
        Image.fromarray(photo()).save(project.write(name, ""))
    data = {"format": "images", "path": "photos", "transform": "finder:prepare"}
    settings = {"checkpoint": {"seed": 0}, "precisions": ["fp16"], "onnx": {"dynamo": False}}
    project.configure(model={"target": "finder:Finder"}, data=data, **settings)
    assert_good(report := project.deploy())
    assert "boxes.center" in report.model_dump_json()
    plan = next(record for record in read_records("net").values() if record.step == "plan")
    assert not plan.again
    Image.fromarray(photo()[::-1]).save("photos/day/1.jpg")
    Image.fromarray(photo()).save("photos/night/2.png")
    changes = [change for each in plan.dependencies for change in each.changes(Path())]
    assert changes == ["photos/day/1.jpg", "the listing of photos/night"]

    bags.write_bag(Path("drive"), [*clouds(), ("/front/compressed", 5, bags.compressed(0, photo()))])
    assert "photos/night/2.png: 1 boxes" in list(
        predict("net", [Path("photos"), Path("drive")], None, "onnx", Path("out"))
    )
    for name in ("day/1", "night/1", "drive/000000"):
        drawn = ElementTree.parse(f"out/{name}.svg")
        assert drawn.findtext("{*}text") == "<b>kite</b> 99%"
        assert drawn.find("{*}path").get("d") == "M8.0 6.0H24.0V18.0H8.0Z"
    ((topic, _, marker),) = messages_in("out/drive.markers.mcap")
    assert (topic, marker.type, marker.header.frame_id) == ("/stagecast/image_markers", 2, "camera")
    corners = [(16, 12), (48, 12), (48, 12), (48, 36), (48, 36), (16, 36), (16, 36), (16, 12)]
    np.testing.assert_allclose([(point.x, point.y) for point in marker.points], corners, atol=0.2)


def test_a_photo_that_is_read_outside_planning_is_noticed(project):
    Image.fromarray(photo()).save("a.png")
    frames = open_source(Source(format="images", path="a.png"), Path())
    with ThreadPoolExecutor() as pool:  # so that no code of the test's own is among the callers
        read = partial(pool.submit, frames.__getitem__, 0)
        assert changes_after(lambda: read().result(), Path("a.png").unlink) == ["a.png"]


def test_classified_points_are_marked_by_class(project):
    frames = BagFrames(bags.write_bag(Path("a"), clouds(1)))
    with writing_markers(Path("out.mcap")) as markers:
        markers.add(frames.leading(0), PointSegmentation(), frames[0], {"labels": torch.arange(12) % 3 - 1})
    _, first, second = messages_in("out.mcap")[0][2].markers
    assert (first.type, first.ns, second.ns) == (8, "0", "1")
    assert [point.x for point in second.points] == frames[0]["points"][2::3, 0].tolist()


def lengths(path, scale):
    return [{"x": torch.tensor(scale * len(line))} for line in Path(path).read_text().splitlines()]


def test_predict_reads_as_the_model_does(project):
    def first(path, /, **source):
        (recording,) = open_recordings([Path(path)], Source(**source), {})
        return recording.names(), recording.frames[-1]

    project.write("words.txt", "a\nabc")
    own = {"target": f"{__name__}:lengths", "args": {"path": "other.txt", "scale": 2}}
    assert first("words.txt", **own) == (["words/000000", "words/000001"], {"x": 6})
    Image.fromarray(photo()).save("a.png")
    with pytest.raises(StagecastError, match="nothing says how to prepare one"):
        first("a.png", target="any:photos")

    bags.write_bag(Path("drive"), drive(12))
    _, frame = first("drive", format="nuscenes", path="any", features=["x", "y", "z", "time"])
    assert frame["points"][:, 3].unique().tolist() == pytest.approx(np.arange(10) / 10)
    _, frame = first("drive", format="kitti", path="any", features=["intensity"], model_intensity_max=200)
    np.testing.assert_array_equal(frame["points"], rows(11)[:, 3:])
    Path("t4").mkdir()
    generate(Path("t4"), "annotation")
    names, frame = first("t4", format="rosbag", path="any", args={"topic": "/points"})
    assert (names[-1], len(frame["points"])) == ("t4/6+08.pcd", 200)
