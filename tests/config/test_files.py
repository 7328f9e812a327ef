import pytest

from stagecast.errors import ConfigError
from stagecast.model.config import Verification
from stagecast.model.project import read_project
from tests.support import ROOT

BASE = 'model: {target: "nets:build"}\ncheckpoint: net.pt\n'
DATA = 'data: {target: "nets:samples"}\n'


def read(project, text, **command_line):
    project.write("config/models/net.yaml", "").write_bytes(text.encode())
    return read_project(project.folder, command_line).models["net"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DATA + "precision: [fp16]", "precision: unknown key. Did you mean 'precisions'"),
        (DATA + "precisions: [fp61]", "precisions.0: unknown value 'fp61'. Did you mean 'fp16'"),
        (
            DATA + "tensorrt: {workspace: 1GiB}",
            "tensorrt.workspace: unknown key. Did you mean 'workspace_size'",
        ),
        (
            DATA + "stages: {a: {input_shapes: {x: {mn: [1]}}}}",
            "stages.a.input_shapes.x.mn: unknown key. Did you mean 'min'",
        ),
        (DATA + "stages: {a: {input_shapes: {x: {min: [4], opt: [2], max: [8]}}}}", "min <= opt <= max"),
        (
            DATA + "verification: {scenarios: [{ref: {backend: onnx, devise: cpu}, test: {backend: onnx}}]}",
            r"scenarios.0.ref.devise: unknown key",
        ),
        (
            DATA + "verification: {scenarios: [{ref: {backend: onnx}, test: {backend: onnx}}]}",
            "could not fail",
        ),
        (
            DATA + "verification: {tolerance: {y: {relativ: 1}}}",
            "tolerance.y.relativ: unknown key. Did you mean 'relative'",
        ),
        (DATA + "verification: {tolerance: .nan}", "verification.tolerance"),
        (DATA + "checkpoint: other.pt", "duplicate key 'checkpoint'"),
        (DATA + "onnx: [", "not valid YAML"),
        ("data: {formt: bin, path: a}", "data.formt: unknown key. Did you mean 'format'"),
        ("data: {format: kiti, path: a}", "data.format: unknown value 'kiti'"),
        ("data: {format: bin}", "data: give either"),
        ("", "data: this key is required"),
    ],
)
def test_a_mistake_names_file_key_and_nearest_name(project, text, message):
    with pytest.raises(ConfigError, match=f"config/models/net.yaml: .*{message}"):
        read(project, BASE + text)


def test_an_unknown_model_or_option_is_refused(project):
    with pytest.raises(ConfigError, match=r"unknown model 'nett'\. Did you mean 'net'"):
        read(project, BASE + DATA, select="net,nett")
    with pytest.raises(ConfigError, match=r"selct: unknown key\. Did you mean 'select'"):
        read(project, BASE + DATA, selct="net")


def test_a_file_saved_on_windows_reads_like_a_clean_one(project):
    text = 'model: {target: "a:b", args: {rate: 1e-2}}\n\ncheckpoint: é +.pt\n' + DATA + "onnx:\n"
    config = read(project, "\ufeff" + text.replace("\n", "\r\n"))
    assert config == read(project, text)
    assert config.model.args == {"rate": 0.01}
    assert (
        config.tensorrt.workspace_size
        == read(project, text + "tensorrt: {workspace_size: 4GiB}").tensorrt.workspace_size
    )


@pytest.mark.parametrize(
    ("tolerance", "absolute", "relative"),
    [
        (0.5, 0.5, 0),
        ({"relative": 0.1}, 0, 0.1),
        ({"fp16": 0.2, "fp32": 0.1}, 0.2, 0),
        ({"y": 0.3, "z": 1}, 0.3, 0),
        ({"fp16": 0.2, "y": 0.3}, 0.3, 0),
        ({"fp16": {"y": {"relative": 0.4}}, "y": 0.3}, 0, 0.4),
        ({"fp16": {"z": 1}, "default": 0.6}, 0.6, 0),
    ],
)
def test_the_most_specific_tolerance_wins_and_survives_a_round_trip(tolerance, absolute, relative):
    settings = Verification(tolerance=tolerance)
    for each in (settings, Verification(**settings.model_dump())):
        found = each.tolerance_for("fp16", "y")
        assert (found.absolute, found.relative) == (absolute, relative)


def test_there_is_no_tolerance_unless_config_gives_one_for_the_precision():
    assert Verification().tolerance_for("fp16", "y") is None
    assert Verification(tolerance={"fp32": 0.1}).tolerance_for("fp16", "y") is None


def test_every_shipped_config_is_valid():
    names = [path.stem for path in (ROOT / "config/models").iterdir()]
    assert list(read_project(ROOT, {"select": names}).models) == names


def test_arguments_on_the_command_line_keep_their_types(project):
    from snakemake.cli import parse_config

    given = (
        "override={model: {target: 'a:b', args: {n: 3, sizes: [0.5, 1e-2], flag: false, name: x1}}, checkpoint: '7'}"
    )
    project.use("OneGraph")
    config = read_project(project.folder, parse_config([given])).models["net"]
    assert config.model.args == {"n": 3, "sizes": [0.5, 0.01], "flag": False, "name": "x1"}
    assert config.checkpoint.path == "7"
