"""What the workflow itself costs on two cores: cold, with nothing to do, after a change, and in memory and disk."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
from tabulate import tabulate

from benchmarks import chain
from stagecast.cli.init import FILES

STAGECAST = [sys.executable, "-m", "stagecast"]
RUN = [*STAGECAST, "run", "--cores", "2"]
VARIANTS, GRAPHS = 100, 30
Command = Sequence[str | Path]
Figures = dict[str, float]


@dataclass(frozen=True)
class Project:
    """An empty folder, and the checkout of stagecast that runs in it."""

    folder: Path
    checkout: Path = Path(__file__).resolve().parents[1]

    def start(self, command: Command) -> subprocess.Popen[bytes]:
        environment = os.environ | {"PYTHONPATH": str(self.checkout / "lib")}
        with (self.folder / "output.txt").open("w") as output:
            return subprocess.Popen(command, cwd=self.folder, env=environment, stdout=output, stderr=output)

    def finish(self, process: subprocess.Popen[bytes]) -> None:
        if process.wait():
            sys.exit((self.folder / "output.txt").read_text())

    def seconds(self, command: Command, repeats: int = 1) -> float:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            self.finish(self.start(command))
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def use_chain(self, graphs: int, layers: int, width: int, **config: Any) -> Path:
        """Returns its checkpoint."""
        shutil.copy(chain.__file__, self.folder)
        weights = self.folder / "chain.safetensors"
        safetensors.torch.save_file(chain.Chain(graphs, layers, width).state_dict(), weights)
        settings: dict[str, Any] = {
            "model": {"target": "chain:Chain", "args": {"graphs": graphs, "layers": layers, "width": width}},
            "data": {"target": "chain:samples", "args": {"width": width}},
            "verification": {"tolerance": {"relative": 0.01}},  # release 0.1.0 needs one
        }
        if "checkpoints" not in config:
            settings["checkpoint"] = weights.name
        (self.folder / "config/models").mkdir(parents=True)
        (self.folder / "config/models/chain.yaml").write_text(json.dumps(settings | config))
        return weights


def time_demo(project: Project) -> Figures:
    folder, deploy = project.folder, [*RUN, "engines"]
    project.seconds([*STAGECAST, "init"])
    (folder / "trivial.smk").write_text('rule all:\n    output: touch("done")\n')
    times = {"centerpoint_demo, cold": project.seconds(deploy), "nothing to do": project.seconds(deploy, 5)}
    times["a trivial Snakefile"] = project.seconds([sys.executable, "-m", "snakemake", "-c2", "-s", "trivial.smk"], 5)
    weights = safetensors.torch.load_file(folder / FILES[1])
    weights["bbox_head.vel.1.bias"] += 0.01
    safetensors.torch.save_file(weights, folder / FILES[1])
    return times | {"one stage's weights changed": project.seconds(deploy)}


def time_graphs(project: Project) -> Figures:
    project.use_chain(GRAPHS, layers=1, width=32, precisions=["fp16"])
    return {f"{GRAPHS} small graphs in fp16, cold": project.seconds([*RUN, "engines"])}


def time_planning(project: Project) -> Figures:
    """A dry run over a sweep in two precisions, before anything is built."""
    weights = project.use_chain(2, layers=1, width=32, checkpoints="epoch*.safetensors")
    for number in range(VARIANTS // 2):
        shutil.copy(weights, project.folder / f"epoch{number}.safetensors")
    return {f"a dry run of {VARIANTS} variants": project.seconds([*RUN, "--dry-run", "engines"])}


def measure_footprint(project: Project) -> Figures:
    """As multiples of the checkpoint's size."""
    size = project.use_chain(1, layers=12, width=2048).stat().st_size
    process, largest = project.start([*RUN, "engines"]), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            jobs = psutil.Process(process.pid).children(recursive=True)
            largest = max(largest, 0, *(job.memory_info().rss for job in jobs))
        time.sleep(0.02)
    project.finish(process)
    files = [path.stat() for name in ("results", ".stagecast") for path in (project.folder / name).rglob("*")]
    on_disk = sum({file.st_ino: file.st_size for file in files}.values())
    name = f"a checkpoint of {size >> 20} MiB in fp32 and fp16"
    return {f"{name}: the largest process, in checkpoints": largest / size, f"{name}: disk": on_disk / size}


def time_resnet(project: Project) -> Figures:
    """Export and fp16, which is what Olive does too."""
    _use_resnet(project)
    command = [*RUN, "onnx"]
    return {"ResNet-18 to fp16 ONNX, cold": project.seconds(command), "ResNet-18, cached": project.seconds(command, 3)}


def time_olive(project: Project, olive: Path) -> Figures:
    _use_resnet(project)
    (project.folder / "loader.py").write_text(
        "import resnet, safetensors.torch\n"
        "def load(path):\n"
        "    model = resnet.ResNet18()\n"
        "    model.load_state_dict(safetensors.torch.load_file(path))\n"
        "    return model.eval()\n"
    )
    borders = {"input_names": ["image"], "input_shapes": [[1, 3, 224, 224]], "output_names": ["logits"]}
    model = {"type": "PyTorchModel", "model_path": "weights/model.safetensors", "io_config": borders}
    model |= {"model_script": "loader.py", "script_dir": ".", "model_loader": "load"}
    passes = {
        "export": {"type": "OnnxConversion", "target_opset": 19},
        "fp16": {"type": "OnnxFloatToFloat16", "keep_io_types": True},
    }
    workflow = {"input_model": model, "passes": passes, "output_dir": "olive"}
    (project.folder / "olive.json").write_text(json.dumps(workflow))
    command = [olive, "run", "--config", "olive.json", "--disable_telemetry"]
    times = {"Olive, cold": project.seconds(command), "Olive, cached": project.seconds(command, 3)}
    if not list((project.folder / "olive").rglob("*.onnx")):
        sys.exit("Olive wrote no model.")
    return times


def _use_resnet(project: Project) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copytree(Path(__file__).with_name("resnet18"), project.folder, dirs_exist_ok=True)
    hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", local_dir=project.folder / "weights")


CASES = {
    "demo": time_demo,
    "graphs": time_graphs,
    "planning": time_planning,
    "footprint": measure_footprint,
    "resnet": time_resnet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--beside", type=Path, nargs="*", default=[], help="other checkouts of stagecast, to compare")
    parser.add_argument("--olive", type=Path, help="the `olive` command of Microsoft Olive, to time it as well")
    options = parser.parse_args()
    for case in options.cases:
        columns = []
        for checkout in (Project.checkout, *options.beside):
            with tempfile.TemporaryDirectory() as folder:
                columns.append(CASES[case](Project(Path(folder), checkout.resolve())))
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        print(tabulate(rows, tablefmt="plain", floatfmt=".2f"), flush=True)
    if options.olive:
        with tempfile.TemporaryDirectory() as folder:
            times = time_olive(Project(Path(folder)), options.olive)
        print(tabulate(times.items(), tablefmt="plain", floatfmt=".2f"))


if __name__ == "__main__":
    main()
