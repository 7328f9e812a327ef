"""Other people's networks, from images on the device to logits on the host: stagecast beside torch.compile.

Each network has a process of its own. They compile at the same time, and are then timed one after another.
"""

import argparse
import copy
import json
import multiprocessing
import statistics
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from tabulate import tabulate

import stagecast
from benchmarks.cases import run_workflow, variant_of
from benchmarks.engines import kernel_times, race
from benchmarks.network_cases import NETWORKS, build, samples
from stagecast.runtime.backends.pytorch import true_fp32
from stagecast.verify.reports import Report

Predictor = Callable[[torch.Tensor], torch.Tensor]


class Turns(NamedTuple):
    gpu: threading.Lock
    deployed: threading.Event
    all_ready: threading.Barrier


def config_of(name: str) -> dict[str, Any]:
    return {
        "model": {"target": "benchmarks.network_cases:build", "args": {"name": name}},
        "checkpoint": {"seed": 0},
        "data": {"target": "benchmarks.network_cases:samples", "args": {"name": name}},
    }


def logits_of(returned: Any) -> torch.Tensor:
    return returned if isinstance(returned, torch.Tensor) else next(iter(returned.values()))


def compiled(half: torch.nn.Module, mode: str, images: torch.Tensor, turns: Turns) -> Predictor:
    @torch.compile(mode=mode, dynamic=False)
    def logits(images: torch.Tensor) -> torch.Tensor:
        return logits_of(half(images.to(torch.float16, memory_format=torch.channels_last))).float()

    # The first calls time cuDNN's and Triton's candidates, which another network's first calls would disturb.
    with ExitStack() as turn:
        take_turn = cache(lambda: turn.enter_context(turns.gpu))
        callback = torch._dynamo.on_compile_end(lambda _: take_turn())
        for _ in range(3):
            logits(images)
        torch._dynamo.callback_handler.remove_end_callback(callback)
    return lambda images: logits(images).cpu()


@torch.no_grad()
def measure(name: str, options: argparse.Namespace, turns: Turns) -> dict[str, Any]:
    argument, variant = NETWORKS[name].argument, variant_of(name, options.work)
    frames = [sample[argument].cuda() for sample in samples(name, frames=4)]
    torch.backends.cudnn.benchmark = True
    try:
        half = build(name).eval().to("cuda", torch.float16, memory_format=torch.channels_last)
        baselines = {mode: compiled(half, mode, frames[0], turns) for mode in options.compile_modes}
        halves = [half]
        if hasattr(half, "set_attn_implementation"):
            # Compiled, some of transformers' models build a mask that keeps their attention from being fused.
            halves.append(copy.deepcopy(half))
            halves[1].set_attn_implementation("eager")
            baselines["written-out attention"] = compiled(halves[1], options.compile_modes[0], frames[0], turns)
        turns.deployed.wait()
        pipeline = stagecast.load(variant, allow_failed=True)
        weights = safetensors.torch.load_file(next(variant.glob("*/weights.safetensors")))
        for each in halves:
            each.load_state_dict(weights)
        torch.backends.cudnn.enabled = False  # spares the reference cuDNN's search
        with true_fp32():
            reference = logits_of(stagecast.load(variant, "pytorch", "cuda").model(frames[0])).cpu()
        torch.backends.cudnn.enabled = True
    finally:
        turns.all_ready.wait()

    contenders = {"stagecast": lambda images: logits_of(pipeline({argument: images})), **baselines}
    with turns.gpu:
        results: dict[str, Any] = race(contenders, frames)
        for contender, predict in contenders.items():
            results[contender]["error"] = float((predict(frames[0]) - reference).norm() / reference.norm())
            if options.profile:
                results[contender]["kernels_ms"] = kernel_times(partial(predict, frames[0]))
    report = Report.read(variant / "report.json")
    results["stagecast"] |= {"verdict": report.verdict, "notes": report.notes}
    mode = min(baselines, key=lambda each: results[each]["median_ms"])
    return {"stagecast": results["stagecast"], "torch_compile": results[mode] | {"mode": mode}}


def show(results: dict[str, dict[str, Any]]) -> None:
    for title, held_out in (("network", False), ("held out", True)):
        rows = []
        for name, result in results.items():
            if NETWORKS[name].held_out == held_out:
                ours, theirs = result["stagecast"], result["torch_compile"]
                times = [ours["median_ms"], theirs["median_ms"]]
                rows.append([name, *times, times[1] / times[0], ours["error"], theirs["error"], ours["verdict"]])
        if rows:
            rows.append(["geometric mean", None, None, statistics.geometric_mean(row[3] for row in rows)])
            headers = [title, "stagecast ms", "torch.compile ms", "ratio", "error", "torch.compile's error", "verdict"]
            print(tabulate(rows, headers, floatfmt=".3g"), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write {network: {contender: {median_ms, p99_ms, ...}}} here")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--compile-modes", nargs="+", default=["reduce-overhead"], help="the fastest counts")
    parser.add_argument("--profile", action="store_true", help="also write each kernel's time")
    parser.add_argument("--work", type=Path, default=Path(".stagecast/networks"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU.\n")

    names, processes = options.networks, multiprocessing.get_context("spawn")
    with processes.Manager() as manager, ProcessPoolExecutor(len(names), processes) as pool:
        turns = Turns(manager.Lock(), manager.Event(), manager.Barrier(len(names)))
        running = {name: pool.submit(measure, name, options, turns) for name in names}
        try:
            run_workflow({name: config_of(name) for name in names}, options.work, check=False)
        finally:
            turns.deployed.set()
    failures = {name: each.exception() for name, each in running.items() if each.exception()}
    results = {name: each.result() for name, each in running.items() if name not in failures}
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    print(torch.cuda.get_device_name())
    show(results)
    if failures:
        parser.exit(1, f"These could not be measured: {failures}\n")
    if failed := [name for name, result in results.items() if result["stagecast"]["verdict"] == "failed"]:
        parser.exit(1, f"These failed verification: {', '.join(failed)}\n")


if __name__ == "__main__":
    main()
