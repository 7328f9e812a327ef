"""`stagecast.deploy`, from scripts as users write them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stagecast
from stagecast.errors import StagecastError
from stagecast.model.stored import identity_of, read_model
from stagecast.workflow.job_record import read_records
from tests.finding import habits
from tests.support import GOOD_VERDICT, assert_brief, code_blocks

SCRIPT = """
import torch, stagecast, helper

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.names = torch.nn.Linear(8, 4), {"car", "bus", "bicycle"}

    def forward(self, x):
        return {"output": self.layer(x[x[:, 0] > 0]) * helper.GAIN, "kept": (x[:, 0] > 0).numpy()}

torch.manual_seed(0)
model, samples = Net(), [{"x": torch.randn(30, 8)} for _ in range(6)]
PATCH
result = stagecast.deploy(model, samples, onnx={"dynamo": False})
assert model.training
torch.testing.assert_close(result.load()(samples[0])["output"], model(**samples[0])["output"], atol=0.01, rtol=0)
print("verdict:", result.verdict)
"""


def python(project, text):
    script = project.write("script.py", text)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, env=project.environment())
    return result.stdout + result.stderr


def attempts(monkeypatch):
    with monkeypatch.context() as patched:
        patched.chdir("deploy")
        return {name: record.attempt for name, record in read_records("net").items()}


def test_a_script_deploys_once_and_code_that_it_patched_is_noticed(project, monkeypatch):
    project.write("helper.py", "GAIN = 2")
    output = python(project, SCRIPT.replace("PATCH", ""))
    assert output.index("net/fp16: building the engine of layer") < output.index(f"verdict: {GOOD_VERDICT}")
    assert_brief(output)
    before = attempts(monkeypatch)
    assert "export-layer" in before
    assert f"verdict: {GOOD_VERDICT}" in python(project, SCRIPT.replace("PATCH", "# a comment"))
    assert attempts(monkeypatch) == before
    output = python(project, SCRIPT.replace("PATCH", "helper.GAIN = 3"))
    assert "StagecastError" in output
    assert_brief(output, "its code on disk is not the code that made them")
    assert "in the code at <Net.forward in your script or notebook>:9" in output


def test_a_class_from_a_file_that_was_loaded_under_another_name_is_stored_whole(project):
    project.write("parts/3d-net.py", "import torch\nclass Net(torch.nn.ReLU):\n    pass")
    loading = """
import importlib.util, sys, stagecast.model.stored
spec = importlib.util.spec_from_file_location("backbone", "parts/3d-net.py")
sys.modules["backbone"] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
with open("model.pt", "wb") as stream:
    stagecast.model.stored.write_model(module.Net(), stream)
"""
    assert python(project, loading) == ""
    assert read_model("model.pt")(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_the_readmes_example_runs_as_a_notebook_would_run_it(project):
    example = code_blocks("README.md", "python")[0]
    output = python(project, f"exec(compile({example!r}, '<cell 1>', 'exec'))")
    assert f"{GOOD_VERDICT} torch.Size([1, 8, 30, 30])" in output


def test_a_models_identity_is_its_weights_its_attributes_and_its_code():
    def identity(decay=0.5, seed=0, activation=lambda x: x + 1):
        torch.manual_seed(seed)
        model = habits.Tracker(decay)
        model.activation = activation
        return identity_of(model)

    others = [identity(decay=0.6), identity(seed=1), identity(activation=lambda x: x + 2)]
    assert identity() == identity()
    assert len({identity(), *others}) == 4


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"samples": []}, "samples is empty"),
        ({"samples": {"x": torch.ones(1)}}, "Give a list of them"),
        ({"samples": [torch.ones(1)]}, "expected a mapping"),
        ({"samples": [{"x": [object()]}]}, "'x.0' is of type object"),
        ({"precisions": ["fp61"]}, "Did you mean 'fp16'"),
        ({"checkpoint": "a.pt"}, "leave out `checkpoint`"),
        ({"name": "../up"}, "cannot be a file name"),
        ({"name": "mine"}, "mine.yaml is in the way"),
    ],
)
def test_bad_arguments_are_explained_and_nothing_of_the_users_is_lost(project, changes, problem):
    own = project.write("deploy/config/models/mine.yaml", "# mine")
    with pytest.raises(StagecastError, match=problem):
        stagecast.deploy(**{"model": habits.Splat(), "samples": habits.rows(2)} | changes)
    assert own.read_text() == "# mine"
    assert not Path("deploy/results").exists()
