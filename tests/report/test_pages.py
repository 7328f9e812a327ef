"""The pages as a browser builds them, and the tables as a spreadsheet reads them."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pandas
import pytest

from tests.support import assert_brief


class Document(HTMLParser):
    def __init__(self, path, profile):
        super().__init__()
        if not (browser := shutil.which("chromium")):
            pytest.skip("needs Chromium")
        quiet = [
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ]
        command = [
            browser,
            "--headless",
            *quiet,
            *["--no-sandbox"] * (os.geteuid() == 0),
            f"--user-data-dir={profile}",
            "--dump-dom",
        ]
        self.tags, self.text = [], ""
        self.feed(
            subprocess.run(
                [*command, path.resolve().as_uri()], capture_output=True, text=True, check=True, timeout=120
            ).stdout
        )

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data if self.lasttag not in ("style", "title") else ""


def test_evaluation_pages_and_tables_with_names_that_must_stay_text(project, tmp_path):
    name = "=1+<img src=x onerror=alert(1)>"
    project.use("Classifier", "labelled_rows")
    output = project.run("engines", "evaluate")
    assert "mIoU drop" in output
    project.run("report")

    page = Document(Path("results/net/report.html"), tmp_path / "browser")
    assert page.text.split()[0] in ("partial", "passed")
    assert name in page.text
    assert "IoU =class<b>" in page.text
    assert not {"img", "script", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert ("a", {"href": "net/report.html"}) in Document(Path("results/index.html"), tmp_path / "browser").tags
    assert f"'{name}" in set(pandas.read_csv("results/net/differences.csv")["output"])
    assert set(pandas.read_csv("results/net/metrics.csv")["frames"]) == {28}  # the evaluation's, not the gate's 8

    project.stagecast("run", "--report", "snakemake.html", "engines")
    assert "report.html" in Path("snakemake.html").read_text()

    project.edit(verification={"metric": {"target": "tests.nets:accuracy"}, "expected_metric": 2})
    assert_brief(project.stagecast("evaluate", "--cores", "2", succeeds=False), "expected accuracy")
    assert "Why fp16 failed" in Path("results/net/report.html").read_text()


def test_a_detectors_page_draws_its_worst_frames(project, tmp_path):
    data = {"target": "stagecast.lidar.simulator:SimulatedScenes", "args": {"frames": 4}}
    project.use_shipped(
        "centerpoint_demo", data=data, precisions=["fp16"], onnx={"dynamo": False}, tensorrt={"gpu": "portable"}
    )
    project.make("results/centerpoint_demo/report.html", model="centerpoint_demo")
    page = Document(Path("results/centerpoint_demo/report.html"), tmp_path / "browser")
    paths = [attributes["d"] for tag, attributes in page.tags if tag == "path"]
    assert len(paths) == 8  # in each of two frames: the points, both sides' boxes and the labels
    assert all(path.count("M") > 5 for path in paths)
    assert page.text.index("built but not executed") < page.text.index("merge_convolutions")
    assert re.search(r"engine [\d.]+ [KM]iB", page.text)
    assert "profile [1, 11] to [" in page.text
