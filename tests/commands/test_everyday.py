"""The commands beside `run`, as a user types them."""

import json
import os
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch
import yaml

from stagecast.cli.debug_advice import advice_for_node
from stagecast.cli.json_schema import json_schema
from stagecast.cli.predict import predict
from stagecast.errors import StagecastError
from stagecast.lidar.simulator import CLASSES, SimulatedScenes
from stagecast.model.project import read_yaml
from tests.support import HAS_GPU, ROOT, on_both


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "stagecast", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in result.stdout
    assert not {"torch", "numpy", "pydantic", "snakemake"} & set(result.stderr.split())


def test_a_path_that_cannot_be_written_is_named_without_a_traceback(project):
    project.write("notes.txt", "mine")
    assert (
        project.stagecast("init", "notes.txt", succeeds=False) == "error: notes.txt/config/models: Not a directory.\n"
    )
    assert Path("notes.txt").read_text() == "mine"


@on_both
def test_doctor_says_what_runs_here(project):
    output = " ".join(project.stagecast("doctor", "--selftest").split())
    assert "build engines yes" in output
    assert f"run engines {'yes' if HAS_GPU else 'no An NVIDIA GPU'}" in output
    assert f"fp16 convolution: built{' and run, within' if HAS_GPU else ', but not run'}" in output
    assert "linear: FAILED" not in output


def test_inspect_and_placement_follow_the_config_and_build_nothing(project):
    project.use(
        "Loud", "quadrants", stages={"model": {"dynamic_axes": {"x": {0: "rows"}}, "unquantized": ["layers.4"]}}
    )
    assert "x float32 [rows, 32] [1, 32] [128, 32] [256, 32]" in " ".join(project.stagecast("inspect", "net").split())
    output = " ".join(project.stagecast("placement", "net").split())
    assert "int8 0.1 layers.2/Gemm fp16 0.1 layers.4/Gemm config: unquantized has 'layers.4'" in output
    assert sorted(path.name for path in Path("results/net").iterdir()) == ["logs", "work"]
    project.edit(checkpoint="absent.pt")
    (line,) = project.stagecast("inspect", "net", succeeds=False).splitlines()
    assert line.startswith("error: net, plan: checkpoint absent.pt does not exist")


def test_predict_writes_boxes_and_a_picture_for_each_frame(project):
    name, scene = "centerpoint_demo", SimulatedScenes(seed=4)[0]
    data = {"target": "stagecast.lidar.simulator:SimulatedScenes", "args": {"frames": 2}}
    project.use_shipped(name, precisions=["fp16"], data=data, onnx={"dynamo": False}).deploy(name)
    scene["points"].numpy().tofile(project.write("frames/a <b>.1.BIN", ""))
    np.save("frames/empty.npy", np.zeros((0, 5), np.float32))
    assert "empty.npy: 0 boxes" in project.stagecast("predict", name, "frames", "--output", "out")
    best = json.loads(Path("out/a <b>.1.json").read_text())[0]
    distances = np.linalg.norm(scene["labels"]["boxes"][:, :2].numpy() - best["box"][:2], axis=1)
    assert distances.min() < 0.5
    assert best["class"] == CLASSES[scene["labels"]["classes"][distances.argmin()]]
    assert ElementTree.parse("out/a <b>.1.svg").findtext("{*}title") == "a <b>.1"
    assert len(list(predict(name, [], None, "onnx", None))) == 4
    project.write("other/empty.bin", "")
    (scene["points"][:11, :4] / torch.tensor([1, 1, 1, 255])).numpy().tofile("kitti.bin")
    reading = {"columns": ["x", "y", "z", "intensity"], "intensity_max": 1}
    assert "kitti.bin: 0 boxes" in predict(name, [Path("kitti.bin")], None, "onnx", None, reading)
    for paths, output, message in (
        (["absent"], None, "does not exist"),
        (["kitti.bin"], None, "--columns is wrong"),
        (["config"], None, "holds none"),
        (["frames", "other"], None, "two frames are named 'empty'"),
        (["frames"], Path("frames"), "holds frames"),
    ):
        with pytest.raises(StagecastError, match=message):
            list(predict(name, [*map(Path, paths)], None, "onnx", output))


def test_predict_in_a_read_only_folder_asks_for_another(project):
    # Root writes anywhere, unless its child gives that right up.
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if subprocess.run(" ".join([*as_a_user, "true"]), shell=True).returncode:
        pytest.skip("no folder is read-only for this user")
    project.use("OneGraph").deploy()
    Path("results/net/fp16").chmod(0o555)
    command = [*as_a_user, *project.command("predict", "net", "--backend", "onnx")]
    result = subprocess.run(command, env=project.environment(), capture_output=True, text=True)
    Path("results/net/fp16").chmod(0o755)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == (
        "error: results/net/fp16/predictions: Permission denied. Choose another folder with --output."
    )


def test_the_schema_takes_every_shipped_config_and_shorthand_but_no_mistake():
    validator = jsonschema.Draft202012Validator(json_schema("model"))
    validator.check_schema(validator.schema)
    for path in (*ROOT.glob("config/models/*.yaml"), *ROOT.glob("examples/*/config/models/*.yaml")):
        validator.validate(config := read_yaml(path))
    for change in (
        {"checkpoint": {"path": "a.pt", "rename": {"^a": "", "^b": None}}},
        {"verification": {"tolerance": 0.1}, "onnx": None, "tensorrt": {"workspace_size": "2GiB"}},
        {"verification": {"tolerance": {"fp16": {"heatmap": {"relative": 0.1}}, "score": 1}}},
    ):
        validator.validate(config | change)
    for change in ({"precision": ["fp16"]}, {"precisions": ["int4"]}, {"onnx": {"opset": 1}}, {"checkpoints": "*.pt"}):
        assert not validator.is_valid(config | change)
    jsonschema.validate(read_yaml(ROOT / "config/config.yaml") | {"select": "a,b"}, json_schema("project"))


@pytest.mark.parametrize("stage", ["backbone", "0", "1.10", "on"])
def test_debugs_advice_names_the_stage_as_text(stage):
    departure = SimpleNamespace(node="0/Gemm", module="0")
    advice = advice_for_node("net", stage, departure, SimpleNamespace(precision="fp16", islands={}, layers=[]))
    assert yaml.safe_load(advice.partition("\n\n")[2]) == {"stages": {stage: {"keep_fp32": ["0"]}}}
