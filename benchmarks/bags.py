"""That reading a bag costs what is read, and not what the bag holds. Each figure comes from a process of its own."""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from stagecast.model.config import Source
from stagecast.model.samples import open_source

STORAGES = {
    "MCAP": ("mcap", None),
    "MCAP, zstd": ("mcap", "STORAGE"),
    "SQLite": ("sqlite", None),
    "ROS 1": ("ros1", None),
}
LENGTHS, SWEEPS, READ = (200, 2000), (1, 10), 16


def records(points: np.ndarray, frames: int) -> Iterator[tuple[str, int, Any]]:
    """Clouds in Autoware's layout at 10 Hz, and the vehicle's pose at 50 Hz."""
    from tests.lidar import bags

    kind, content = bags.cloud(0, points, bags.XYZIRCAEDT)
    yield "/tf_static", 0, bags.transform(0, "base_link", "lidar", [0, 0, 2])
    for now in range(0, 100 * frames + 20, 20):
        yield "/tf", now, bags.transform(now, "map", "base_link", [now / 100, 0, 0])
        if now % 100 == 60:
            yield "/points", now + 1, (kind, content | {"header": bags.header(now - 50, "lidar")})


def measure(bag: str, sweeps: int) -> dict[str, float]:
    """From the first import of rosbags to the last frame."""
    start, cpu_start = time.perf_counter(), time.process_time()
    frames = open_source(Source(format="rosbag", path=bag, args={"sweeps": sweeps}), Path())
    for index in random.Random(0).sample(range(len(frames)), READ):
        frames[index]
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    # Not ru_maxrss, which starts at the parent's size.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"seconds": seconds, "CPU seconds": cpu_seconds, "peak MiB": int(peak) / 1024}


def main(key_frame: Path) -> None:
    from tests.lidar.bags import write_bag

    points, table = np.fromfile(key_frame, "<f4").reshape(-1, 5), []
    with tempfile.TemporaryDirectory() as temporary:
        for name, (storage, compression) in STORAGES.items():
            for length in LENGTHS:
                (folder := Path(temporary, "bags")).mkdir()
                bag = write_bag(folder / "drive", records(points, length), storage, compression=compression)
                for sweeps in SWEEPS:
                    command = [sys.executable, "-m", "benchmarks.bags", str(bag), "--measure", str(sweeps)]
                    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                    table.append({"storage": name, "frames": length, "sweeps": sweeps, **figures})
                shutil.rmtree(folder)
    print(f"opening a bag of clouds of {len(points):,} points, and reading {READ} frames")
    print(tabulate(table, "keys", floatfmt=".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a nuScenes key frame, whose points fill each cloud")
    parser.add_argument("--measure", type=int, metavar="SWEEPS", help="take the path for a bag, and measure only that")
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.path, arguments.measure)))
    else:
        main(Path(arguments.path))
