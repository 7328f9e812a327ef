"""torchvision's detectors as they are, from an image on the device to boxes on the host.

`stagecast.deploy` finds their graphs. It is timed beside eager fp16 and torch.compile.
"""

import argparse
import copy
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

import stagecast
from benchmarks.cases import ON_TENSORRT
from benchmarks.engines import CUDA, race
from stagecast.errors import StagecastError
from stagecast.model.nesting import map_tensors
from stagecast.runtime.transfer import to_host
from stagecast.verify.reports import Report

Samples = Sequence[Mapping[str, Any]]
# Seeded, FCOS scores below its usual threshold, and would leave the glue nothing to do.
DETECTORS = {"fcos": {"score_thresh": 0.05}, "maskrcnn": {}}
# What `stagecast debug` advises. All in fp16, TensorRT-RTX moves the seeded Mask R-CNN's boxes beyond their gates.
CONFIG = {"maskrcnn": {"stages": {"backbone": {"precision": "fp32"}}}}


def detector(name: str, side: int) -> tuple[torch.nn.Module, Samples]:
    import torchvision
    from sklearn.datasets import load_sample_images

    torch.manual_seed(0)
    model = torchvision.models.get_model(
        f"{name}_resnet50_fpn", weights_backbone=None, min_size=side, **DETECTORS[name]
    )
    model.box_selection = stagecast.BoxSelection(max_boxes=100, rival_distance=0.6, two_stage=name == "maskrcnn")
    photos = [torch.tensor(np.array(photo)).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
    return model.eval(), [{"images": [image]} for photo in photos for image in (photo, photo.flip(2))]


def _in_fp16(forward: Callable[..., Any], sample: Mapping[str, Any]) -> Any:
    halved = map_tensors(lambda tensor: tensor.half() if tensor.is_floating_point() else tensor, sample)
    return to_host(forward(**halved), CUDA)


def _deploy(build: Callable[[], tuple[torch.nn.Module, Samples]], folder: Path, config: dict[str, Any]) -> None:
    try:
        stagecast.deploy(*build(), folder=folder, verification={"scenarios": ON_TENSORRT}, **config)
    except StagecastError as error:  # engines that fail verification are timed all the same
        print(error)


@torch.no_grad()
def compare(build: Callable[[], tuple[torch.nn.Module, Samples]], folder: Path, **config: Any) -> dict[str, Any]:
    """The model is deployed in another process while torch compiles it in this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        deployed = pool.submit(_deploy, build, folder, config)
        model, samples = build()
        frames = [map_tensors(torch.Tensor.cuda, sample) for sample in samples]
        half = model.eval().to(CUDA, torch.float16, memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = True
        baselines = {
            "eager fp16": partial(_in_fp16, half),
            "torch.compile": partial(_in_fp16, torch.compile(copy.deepcopy(half))),
        }
        for frame in frames * 2:
            baselines["torch.compile"](frame)
        deployed.result()
    variant = folder / "results/net/fp16"
    verdict = Report.read(variant / "report.json").verdict
    return race({f"stagecast ({verdict})": stagecast.load(variant, allow_failed=True), **baselines}, frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("detector", choices=DETECTORS)
    parser.add_argument("--side", type=int, default=800, help="the images' shorter side, as the model resizes them")
    parser.add_argument("--work", type=Path, default=Path(".stagecast/detectors"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU.\n")
    build = partial(detector, options.detector, options.side)
    times = compare(build, options.work / options.detector, **CONFIG.get(options.detector, {}))
    print(torch.cuda.get_device_name())
    rows = [[name, *each.values()] for name, each in times.items()]
    print(tabulate(rows, ["", *times["eager fp16"]], floatfmt=".3g"))
    if "stagecast (failed)" in times:
        parser.exit(1, f"{options.detector} failed verification.\n")


if __name__ == "__main__":
    main()
