"""Every command and target, in the order of a new user's first day, on small frames and on ten times the points."""

import argparse
import shutil
import tempfile
from pathlib import Path

import yaml
from tabulate import tabulate

from benchmarks.workflow import RUN, STAGECAST, Project
from stagecast.model.project import config_file, read_yaml
from stagecast.provenance import packaged_project

AZIMUTH_STEPS = {"small": 500, "ten times": 5000}


def time_commands(name: str, folder: Path, azimuth_steps: int) -> dict[str, float]:
    seconds = Project(folder).seconds
    times = {each: seconds([*STAGECAST, *each.split()]) for each in ("--help", "init", "schema", "doctor")}
    times["doctor --selftest"] = seconds([*STAGECAST, "doctor", "--selftest"])
    shutil.rmtree(folder / "config/models")
    config = read_yaml(packaged_project() / config_file(name))
    config["data"]["args"] |= {"frames": 32, "seed": 77, "azimuth_steps": azimuth_steps}
    config["data"]["verification_frames"] = 8
    config |= {
        "checkpoint": str(packaged_project() / config["checkpoint"]),
        "precisions": ["fp16"],
        "fit": {"steps": 10},
    }
    # The demos' gates were set on other frames, and a run that fails them would end early.
    config["verification"] = {"tolerance": {"relative": 0.05}, "max_metric_drop": 0.05}
    (folder / "config/models").mkdir()
    (folder / config_file(name)).write_text(yaml.safe_dump(config))

    def command(label: str, *arguments: str | Path) -> None:
        times[label] = seconds([*STAGECAST, label.split(",")[0], *arguments])

    command("inspect", name)
    command("inspect, again", name)
    command("placement", name)
    for target in ("onnx", "engines", "evaluate", "benchmark", "report", "bundle"):
        times[f"run {target}"] = seconds([*RUN, "--config", "bundle_partial=true", "--", target])
    command("status")
    command("predict", name)
    command("debug", name, "fp16")
    command("build", next(folder.glob("results/*/fp16/*/bundle")))
    command("fit", name, "--output", "fitted.safetensors")
    command("prune", "--days", "0")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="centerpoint_demo", choices=["centerpoint_demo", "bevfusion_demo", "ptv3_demo"]
    )
    name, columns = parser.parse_args().model, []
    for steps in AZIMUTH_STEPS.values():
        with tempfile.TemporaryDirectory() as folder:
            columns.append(time_commands(name, Path(folder), steps))
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print(tabulate(rows, [f"{name}, seconds", *AZIMUTH_STEPS], floatfmt=".2f"))


if __name__ == "__main__":
    main()
