"""import-linter holds the packages' order. This holds what it cannot see."""

import re

import pytest

from stagecast.provenance import PACKAGE
from stagecast.workflow.step import step_type
from tests.support import ROOT

CORE = ("model", "graph", "runtime", "verify", "report", "workflow")
OF_A_SENSOR = r"lidar|kitti|nuscenes|pcd\b|voxel|pillar|intensity|centerpoint|bevfusion|ptv3|[\"']points[\"']"


@pytest.mark.parametrize("package", CORE)
def test_the_core_names_no_sensor_and_no_model(package):
    files = [path for path in (PACKAGE / package).rglob("*.*") if path.suffix in (".py", ".html", ".svg")]
    assert files
    assert not {path.name: found for path in files if (found := re.findall(OF_A_SENSOR, path.read_text(), re.I))}


def test_each_rule_has_a_script_and_a_step_of_its_name():
    rules = "".join(path.read_text() for path in (ROOT / "workflow/rules").glob("*.smk"))
    scripts = set(re.findall(r'scripts/(\w+)\.py"', rules))
    assert scripts == {path.stem for path in (ROOT / "workflow/scripts").glob("*.py")}
    assert scripts == {path.stem for path in (PACKAGE / "workflow/steps").glob("[!_]*.py")}
    for name in scripts:
        assert re.search(rf"(rule|checkpoint) {name}:", rules)
        assert step_type(name).Outputs._fields
