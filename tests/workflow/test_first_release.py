"""What users stored with 0.1.0 opens whole. That release itself makes the files, from the repository's history."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stagecast
from stagecast.cli.build import build
from stagecast.runtime.bundle import open_bundle
from stagecast.verify.gates import Gates
from stagecast.verify.reports import Report
from tests.support import ROOT, assert_good
from tests.workflow.onnx_on_arrays import check_on_cpu
from tests.workflow.small import start, weights

RELEASE = "e390f80"


def test_a_project_its_results_and_its_bundle_load_and_deploy_again(project, tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
    start(project).edit(verification={"tolerance": {"y": 0.02}, "agreement": {"center": 0.2}})
    project.write("config/config.yaml", "bundle_partial: true")
    command = [sys.executable, "-m", "stagecast", "run", "--cores", "2", "engines", "bundle"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(release / "lib")}, check=True, capture_output=True)

    sample, old = {"x": torch.randn(4, 8)}, project.report()
    assert old.format_version == 1
    kept = Path(shutil.copytree(next(Path("results").rglob("bundle")), tmp_path / "bundle"))
    expected = project.load("pytorch")(sample)
    for folder in ("results/net/fp16", kept):
        torch.testing.assert_close(stagecast.load(folder, "onnx")(sample), expected, atol=0.01, rtol=0)
    bundle = open_bundle(kept)
    (finding,) = Gates(bundle.verification, "fp16").judge(check_on_cpu(bundle, kept, "first"))
    assert (finding.status, finding.gate) == ("held", 0.01)  # the default of that release
    next(kept.glob("*/first.engine")).unlink()
    assert (build(kept) / "first.engine").exists()

    torch.save(weights(1, 1), "net.pt")
    project.run("engines", "bundle")
    assert_good(report := Report.read(Path("results/net/fp16/report.json")))
    assert report.format_version == 2
    for folder in ("results/net/fp16", next(Path("results").rglob("bundle"))):
        assert torch.equal(stagecast.load(folder, "onnx").model.first.weight, weights(1, 1)["first.weight"])
