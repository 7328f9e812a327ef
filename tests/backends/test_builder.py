"""Real engines: portable ones without a GPU."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from stagecast.errors import BackendError, ConfigError
from stagecast.hashing import file_hash
from stagecast.model.config import TensorRT
from stagecast.runtime.backends.onnx_runtime import OnnxRunner
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.backends.target import RTX, resolve_target
from stagecast.runtime.backends.tensorrt_library import library_for
from stagecast.runtime.records import GraphRecord
from stagecast.workflow.paths import Work
from tests.export.engines import built
from tests.nets import tokens
from tests.support import HAS_GPU, Function, exported, on_both, run_onnx


@on_both
def test_an_engine_may_not_use_tf32(tmp_path):
    target = resolve_target(TensorRT())
    engine = built(exported(nn.Linear(64, 64), torch.randn(64, 64)), tmp_path)
    if target.package == RTX:  # it compiles kernels when it loads an engine, and so stores the option
        assert set(re.findall(rb"tf32=\d", bytes(engine))) == {b"tf32=0"}


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(
    ("function", "dtype", "place"),
    [
        (lambda self, x: (x - x[0]).float(), torch.float64, "input 'x0'"),
        (lambda self, x: (x.double() + 1e9 - 1e9).float(), torch.float32, "node 'Cast'"),
        (lambda self, x: x.double(), torch.float32, "node 'Cast'"),
    ],
)
def test_float64_arithmetic_is_never_narrowed(tmp_path, function, dtype, place, dynamo):
    model = exported(Function(function), torch.rand(4, 2, dtype=dtype), dynamo=dynamo)
    with pytest.raises(BackendError, match=f"{place}.* is float64.*TorchStage"):
        built(model, tmp_path)


@pytest.mark.parametrize("dynamo", [True, False])
def test_float64_that_loses_nothing_leaves_the_graph(tmp_path, dynamo):
    def forward(self, x):
        table = (torch.arange(10_000).double() * torch.ones(2, 1, dtype=torch.float64) + 1e9).sin()
        return x[:, 1:].float() + table.float()

    x = torch.rand(2, 2, dtype=torch.float64)
    model = exported(Function(forward), x, dynamo=dynamo)
    assert Signature.of(model).inputs["x0"].dtype == "float32"
    np.testing.assert_allclose(run_onnx(model, x.float())[0], forward(None, x), atol=1e-6)
    assert built(model, tmp_path)


def test_an_engine_with_other_types_than_its_signature_is_refused(tmp_path):
    model = exported(nn.Linear(2, 2), torch.randn(4, 2))
    signature = Signature.of(model)
    signature.outputs["y0"].dtype = "float16"
    with pytest.raises(BackendError, match="'y0' is float16 in the graph, but float32 in the engine"):
        built(model, tmp_path, signature=signature)


def test_an_operator_that_tensorrt_lacks_is_refused_in_words_and_with_advice(tmp_path):
    model = exported(Function(lambda _, x: torch.unique(x).sum()[None]), torch.randn(8), dynamo=False)
    with pytest.raises(BackendError, match=r"\(Unique\): TensorRT does not support this operator\n.*TorchStage"):
        built(model, tmp_path)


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
    assert not any("fp16" in item for item in report.not_checked)  # or it would be repeated for each precision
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


@pytest.mark.slow
def test_weights_over_2_gib_work_and_their_file_counts_in_the_key(project):
    project.use("Huge", "tokens", precisions=["fp32"], graphs=["."])
    work = Work("net").variant("fp32", resolve_target(TensorRT()).name)
    project.make(work.build_record("model"))
    data, engine = work.folder / "model.onnx.data", work.engine("model")
    assert data.stat().st_size > 2**31
    # The engine's key holds the graph's record, and that holds the hash of the weights' file.
    assert GraphRecord.read(Path("results/net/work/fp32/model.graph.json")).files[data.name] == file_hash(data)
    assert engine.stat().st_size > 2**31
    signature = GraphRecord.read(work.folder / "model.graph.json").signature
    assert OnnxRunner("net/model", work.onnx("model"), signature, "cpu")(tokens()[0])["output"].isfinite().all()
    subprocess.run(["rm", "-r", "results", ".stagecast"], check=True)
