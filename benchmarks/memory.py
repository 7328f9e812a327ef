"""One contender's GPU memory, in a process of its own and by NVML, since torch's counters miss TensorRT."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pynvml
import torch

from benchmarks.cases import Frames
from benchmarks.contenders import open_contender

MAIN = "main"


def start_measuring(
    contender: str, case: str, work: Path, frames: Frames, frame_set: str, mode: str, calls: int
) -> subprocess.Popen[str]:
    arguments = map(str, (contender, case, work, frames.folder, frame_set, mode, calls))
    return subprocess.Popen([sys.executable, "-m", "benchmarks.memory", *arguments], stdout=subprocess.PIPE, text=True)


def result_of(process: subprocess.Popen[str]) -> dict[str, float]:
    output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{process.args!r} failed")
    return dict(json.loads(output.splitlines()[-1]))


def used_mib() -> float:
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    processes = [each for handle in handles for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
    (own,) = (each.usedGpuMemory for each in processes if each.pid == os.getpid())
    return float(own) / 2**20


@torch.no_grad()
def _measure(
    contender: str, case: str, work: str, data: str, frame_set: str, mode: str, calls: str
) -> dict[str, float]:
    pynvml.nvmlInit()
    frames = Frames(Path(data))
    clouds = [cloud.cuda() for cloud in (frames.main() if frame_set == MAIN else frames.others()[frame_set])]
    before = used_mib()
    predict = open_contender(contender, case, Path(work), clouds[0], mode).predict
    readings = []
    for number, cloud in enumerate(itertools.islice(itertools.cycle(clouds), int(calls)), start=1):
        predict(cloud)
        if number <= 20 or number % 100 == 0:
            readings.append(used_mib())
    return {
        "peak_mib": max(readings),
        "context_mib": before,
        "growth_mib": readings[-1] - readings[19],
        "frames": int(calls),
    }


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
