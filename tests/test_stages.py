import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stagecast import Backend, Capacity, GraphStage, StageContext, TorchStage, artifact_path, validate_stages
from stagecast.errors import DeclarationError
from stagecast.runtime.recorder import Recorder
from tests.support import ROOT

IDENTITY = torch.nn.Identity()


def graph(name="body", inputs=("x",), outputs=("y",), **fields):
    return GraphStage(name, IDENTITY, inputs, outputs, **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": "x"}, r"inputs=\('x',\)"),
        ({"outputs": ()}, "outputs is empty"),
        ({"outputs": ("x",)}, "distinct names"),
        (
            {"output_fields": (("logit", "scores"),), "outputs": ("logits",)},
            "not an output. Did you mean 'logits'",
        ),
        ({"output_fields": ("y", "scores")}, "pairs"),
        ({"onnx_dynamic_axes": {"z": {0: "rows"}}}, "onnx_dynamic_axes names 'z'"),
        ({"capacities": {"rows": Capacity(4)}}, "not a dynamic axis"),
        ({"torch_fallback_backends": ("onx",)}, "Did you mean 'onnx'"),
        ({"caveats": {"y": " "}}, "Say why"),
    ],
)
def test_a_wrong_field_names_the_stage_and_the_mend(fields, message):
    with pytest.raises(DeclarationError, match=f"stage 'body': .*{message}"):
        graph(**fields)


@pytest.mark.parametrize("name", ["../up", "a b", "$(x)", "", ".hidden"])
def test_a_stage_name_must_be_a_file_name(name):
    with pytest.raises(DeclarationError, match="cannot be a file name"):
        graph(name)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([graph(), TorchStage("body", dict)], "duplicate stage name 'body'"),
        ([TorchStage("glue", dict)], r"no GraphStage among the stages \(glue\)"),
        (
            [graph(output_fields=(("y", "s"),)), graph("last", ("y",), ("z",))],
            "'body' has output_fields.*Move them to 'last'",
        ),
        (
            [graph(), graph("last", ("yy",), ("z",))],
            "'last' reads 'yy' before anything wrote it. Did you mean 'y'",
        ),
        ([IDENTITY], "stage 0 is a Identity"),
    ],
)
def test_a_wrong_list_is_refused(stages, message):
    with pytest.raises(DeclarationError, match=message):
        validate_stages(stages, available=["x"])


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([TorchStage("glue", lambda context: {"z": context["y"]}), graph()], "'glue' reads 'y' before"),
        ([TorchStage("glue", lambda context: {}), graph(inputs=("z",))], "'body' reads 'z' before"),
        ([TorchStage("glue", lambda context: context["x"]), graph()], "'glue' returned a Tensor"),
        ([TorchStage("glue", lambda context: {"x": 3}), graph()], "'body': 'x' is a int"),
        ([graph(outputs=("y", "z"))], "'body': its module returned 1 outputs, but it declares 2"),
        ([graph(onnx_dynamic_axes={"x": {2: "rows"}})], "axis 2 of 'x' is declared dynamic"),
        ([graph(onnx_dynamic_axes={"x": {0: "n", 1: "n"}})], "need different names"),
    ],
)
def test_what_only_a_run_shows_names_its_stage(stages, message):
    with pytest.raises(DeclarationError, match=message):
        Recorder(IDENTITY, stages).record({"x": torch.ones(2, 3)})


def test_an_axis_that_varies_must_be_declared():
    recorder = Recorder(IDENTITY, [graph()])
    recorder.record({"x": torch.ones(2, 3)})
    with pytest.raises(DeclarationError, match=r"\[2, 3\] in one frame and \[4, 3\] in another"):
        recorder.record({"x": torch.ones(4, 3)})


def test_a_missing_name_is_a_key_error():
    with pytest.raises(KeyError, match="Valid: points"):
        StageContext(points=1)["point"]


def test_artifact_path():
    assert artifact_path("out", "body", Backend.ONNX) == Path("out/body.onnx")
    assert artifact_path("out", graph(), "tensorrt") == Path("out/body.engine")
    with pytest.raises(ValueError, match="no artifact"):
        artifact_path("out", "body", Backend.PYTORCH)


def test_planning_and_the_light_steps_import_neither_torch_nor_onnx():
    steps = [path.stem for path in (ROOT / "workflow/scripts").glob("*.py")]
    modules = ["cli", "workflow.closing", "workflow.deployment", *(f"workflow.steps.{name}" for name in steps)]
    imports = ", ".join(f"stagecast.{name}" for name in modules)
    code = f"import sys, {imports}; print({{'torch', 'onnx'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
