"""That evaluation streams, and how fast the metric is beside nuscenes-devkit."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stagecast.lidar.detection_metric import DetectionMetric
from tests.support import ROOT, Project
from tests.verify.devkit import CLASSES, devkit_boxes, devkit_values, random_frames

DEMO = "centerpoint_demo"


def time_metric(count: int = 1000) -> None:
    frames = random_frames(count)
    start, metric = time.perf_counter(), DetectionMetric(CLASSES)
    for frame in frames:
        metric.add(*frame)
    value, ours = metric.values()["mAP"], time.perf_counter() - start
    boxes = devkit_boxes(frames)
    start = time.perf_counter()
    expected = sum(each[0] for each in devkit_values(*boxes).values()) / len(CLASSES)
    theirs = time.perf_counter() - start
    print(f"{count} frames: mAP {value:.6f} in {ours:.2f} s with three ranges")
    print(f"the devkit: mAP {expected:.6f} in {theirs:.2f} s with none")


def time_evaluation(project: Project, count: int) -> None:
    scenes = "stagecast.lidar.simulator:SimulatedScenes"
    data = {
        "target": scenes,
        "args": {"frames": 4},
        "evaluate": {"target": scenes, "args": {"frames": count, "seed": 5}},
    }
    project.use_shipped(DEMO, data=data, precisions=["fp16"]).deploy(DEMO)
    step = f"Project(Path.cwd()).make('evaluate', model='{DEMO}')"
    start = time.perf_counter()
    # The child's own high-water mark: the one that wait4 reports starts at this process's.
    code = (
        f"from pathlib import Path; from tests.support import Project; {step}; print(open('/proc/self/status').read())"
    )
    status = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True
    )
    peak_mib = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    print(f"evaluate, {count} frames: {time.perf_counter() - start:.1f} s, {peak_mib:.0f} MiB")


if __name__ == "__main__":
    time_metric()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for frame_count in (100, 1000):
            time_evaluation(Project(Path(folder)), frame_count)
