"""How long the workflow itself takes on two cores: cold, with nothing to do, and after a change."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
from tabulate import tabulate

from stagecast.cli.init import FILES, init
from stagecast.model.project import read_yaml
from stagecast.provenance import packaged_project

RUN = [sys.executable, "-m", "stagecast", "run", "--cores", "2"]
VARIANTS = 100


def seconds(command: Sequence[str | Path], folder: Path, repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        times.append(time.perf_counter() - start)
        if result.returncode:
            sys.exit(result.stdout + result.stderr)
    return statistics.median(times)


def time_demo(folder: Path) -> dict[str, float]:
    init(folder)
    (folder / "trivial.smk").write_text('rule all:\n    output: touch("done")\n')
    times = {"centerpoint_demo, cold": seconds([*RUN, "engines"], folder)}
    times["nothing to do"] = seconds([*RUN, "engines"], folder, 5)
    times["a trivial Snakefile"] = seconds([sys.executable, "-m", "snakemake", "-c2", "-s", "trivial.smk"], folder, 5)
    weights = safetensors.torch.load_file(folder / FILES[1])
    weights["bbox_head.vel.1.bias"] += 0.01
    safetensors.torch.save_file(weights, folder / FILES[1])
    return times | {"one stage's weights changed": seconds([*RUN, "engines"], folder)}


def time_planning(folder: Path) -> dict[str, float]:
    """A dry run over a sweep in two precisions, before anything is built and with every plan known."""
    config = read_yaml(folder / FILES[0])
    checkpoint, (deployed,) = config.pop("checkpoint"), (folder / "results").glob("*/work")
    (folder / "config/models/sweep.yaml").write_text(json.dumps(config | {"checkpoints": "sweep/*.safetensors"}))
    (folder / "sweep").mkdir()
    names = [f"epoch{number}" for number in range(VARIANTS // len(config["precisions"]))]
    for name in names:
        shutil.copy(folder / checkpoint, folder / "sweep" / f"{name}.safetensors")
    command = [*RUN, "--dry-run", "--config", "select=sweep", "--", "engines"]
    times = {f"planning {VARIANTS} variants, stages unknown": seconds(command, folder)}
    for name in names:
        work = folder / "results" / f"sweep@{name}" / "work"
        (work / "frames").mkdir(parents=True)
        for file in ("weights.safetensors", "stages.json"):
            shutil.copy(deployed / file, work)
    return times | {f"planning {VARIANTS} variants, stages known": seconds(command, folder)}


def time_resnet(folder: Path, olive: Path | None) -> dict[str, float]:
    """Export and fp16, which is what both tools do."""
    from huggingface_hub import hf_hub_download

    shutil.copytree(packaged_project() / "examples/resnet18", folder, dirs_exist_ok=True)
    hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", local_dir=folder / "weights")
    ours = [*RUN, "--config", "override={precisions: [fp16]}", "--", "onnx"]
    times = {"ResNet-18 to fp16 ONNX, cold": seconds(ours, folder), "ResNet-18, cached": seconds(ours, folder, 3)}
    if olive is None:
        return times
    (folder / "loader.py").write_text(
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
    (folder / "olive.json").write_text(json.dumps({"input_model": model, "passes": passes, "output_dir": "olive"}))
    theirs = [olive, "run", "--config", "olive.json", "--disable_telemetry"]
    times |= {"Olive, cold": seconds(theirs, folder), "Olive, cached": seconds(theirs, folder, 3)}
    if not list((folder / "olive").rglob("*.onnx")):
        sys.exit("Olive wrote no model.")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--olive", type=Path, help="the `olive` command of Microsoft Olive, to time it as well")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as demo, tempfile.TemporaryDirectory() as resnet:
        for measure, *arguments in (
            (time_demo, Path(demo)),
            (time_planning, Path(demo)),
            (time_resnet, Path(resnet), options.olive),
        ):
            print(tabulate(measure(*arguments).items(), tablefmt="plain", floatfmt=".2f"), flush=True)


if __name__ == "__main__":
    main()
