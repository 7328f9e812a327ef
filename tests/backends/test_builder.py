"""Real engines: portable ones without a GPU."""

import subprocess
from pathlib import Path

import pytest

from stagecast.errors import ConfigError
from stagecast.hashing import file_hash
from stagecast.model.config import TensorRT
from stagecast.runtime.backends.target import resolve_target
from stagecast.runtime.backends.tensorrt_library import library_for
from tests.support import HAS_GPU, assert_good, on_both


@on_both
def test_an_fp32_engine_states_its_use_of_tf32(project):
    report = project.use("OneGraph", precisions=["fp32"]).deploy()
    assert_good(report)
    assert any("TF32" in note for note in report.notes)
    assert Path("results/net/fp32", report.target, "body.engine").stat().st_size > 1000


def test_a_profile_that_contradicts_a_static_axis_is_refused_before_building(project):
    shapes = {"x": {"min": [1, 4], "opt": [2, 8], "max": [9, 8]}}
    with pytest.raises(Exception, match=r"net\.yaml: stages\.body\.input_shapes\.x: axis 1 is static"):
        project.use("OneGraph", stages={"body": {"input_shapes": shapes}}).deploy()
    assert not list(Path("results").rglob("*.onnx"))


@on_both
@pytest.mark.parametrize("count", [4096, 5000])
def test_a_topk_past_the_limit_is_refused_naming_the_node(project, count):
    report = project.use("Sorting", "long_rows", {"count": count}).deploy()
    assert report.verdict == "failed"
    assert "node 'TopK'" in report.failures[0]
    assert "3,840" in report.failures[0]


@on_both
def test_an_unknown_operator_points_to_plugin_libraries_and_is_partial(project):
    report = project.use("with_plugin").deploy()
    assert report.verdict == "partial"
    assert any("FancyRelu" in item and "tensorrt.plugin_libraries" in item for item in report.not_checked)
    assert report.fallbacks == ["body: PyTorch runs it in place of onnx"]


def test_a_missing_plugin_library_is_a_file_not_found_error(project):
    with pytest.raises(FileNotFoundError, match=r"tensorrt\.plugin_libraries: libacme\.so does not exist"):
        project.use("OneGraph", tensorrt={"plugin_libraries": ["libacme.so"]}).deploy()
    with pytest.raises(FileNotFoundError):
        library_for(resolve_target(TensorRT())).load_plugins([Path("libacme.so")])


def test_a_library_is_loaded_and_one_that_lacks_the_operator_fails(project):
    source = '#include <stdio.h>\n__attribute__((constructor)) void f(void) { fclose(fopen("loaded", "w")); }'
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libacme.so", project.write("acme.c", source)], check=True)
    report = project.use("with_plugin", tensorrt={"plugin_libraries": ["libacme.so"]}).deploy()
    assert Path("loaded").exists()
    assert report.verdict == "failed"


@on_both
def test_a_job_on_another_card_fails_naming_both(project):
    report = project.use("OneGraph", tensorrt={"gpu": "NVIDIA Imaginary 9"}).deploy()
    assert report.verdict == "failed"
    assert f"'nvidia-imaginary-9', but this machine has {'' if HAS_GPU else 'no GPU'}" in report.failures[0]


def test_standard_tensorrt_cannot_be_portable():
    with pytest.raises(ConfigError, match="builds only on a GPU"):
        resolve_target(TensorRT(package="tensorrt", gpu="portable"))


def test_weights_over_2_gib_work_and_their_file_counts_in_the_key(project):
    report = project.use("Huge", "tokens", precisions=["fp32"]).deploy()
    assert_good(report)
    data, engine = (
        Path("results/net/fp32/model.onnx.data"),
        Path("results/net/fp32", report.target, "model.engine"),
    )
    assert data.stat().st_size > 2**31
    before = file_hash(engine)
    with data.open("r+b") as stream:
        stream.write(b"\0" * 4096)
    project.step("engine", model="net", precision="fp32", target=report.target, stage="model")
    assert file_hash(engine) != before
    subprocess.run(["rm", "-r", "results", ".stagecast"], check=True)
