import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from stagecast.errors import BackendError, InputError
from stagecast.graph.files import save_model
from stagecast.graph.passes.channels_last import channels_last
from stagecast.graph.passes.graph import export_graph, import_graph
from stagecast.model.config import ShapeRange, TensorRT
from stagecast.runtime.backends.onnx_runtime import OnnxRunner, has_cuda_provider
from stagecast.runtime.backends.pytorch import TorchRunner
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.backends.target import resolve_target
from stagecast.runtime.backends.tensorrt_builder import build_engine
from stagecast.runtime.backends.tensorrt_runner import TensorRTRunner
from tests.nets import mlp
from tests.support import BACKENDS, Function, exported, on_both, stage_of

graph_backends = pytest.mark.parametrize("backend", BACKENDS[1:])


@pytest.fixture
def open_runner(tmp_path):
    """Axis 0 of every tensor is 'rows', from 2 to 100."""

    def opened(backend, module, *inputs, last=(), device="cpu"):
        axes = {name: {0: "rows"} for name in [*(f"x{i}" for i in range(len(inputs))), "y0"]}
        graph = import_graph(exported(module, *inputs, onnx_dynamic_axes=axes))
        channels_last(graph, last)
        model = export_graph(graph)
        save_model(model, path := tmp_path / "body.onnx")
        signature = Signature.of(model, last)
        if backend == "onnx":
            return OnnxRunner("net/body", path, signature, device)
        profile = {
            f"x{i}": ShapeRange(min=[2, *x.shape[1:]], opt=x.shape, max=[100, *x.shape[1:]])
            for i, x in enumerate(inputs)
        }
        target, engine = resolve_target(TensorRT()), tmp_path / "body.engine"
        engine.write_bytes(build_engine(path, signature, profile, target))
        return TensorRTRunner("net/body", engine, signature, profile, target)

    return opened


def assert_runs(runner, module, *inputs):
    # Reversed, since tensors are bound by name.
    actual = runner({f"x{i}": tensor for i, tensor in reversed(list(enumerate(inputs)))})["y0"]
    assert actual.device == runner.device
    torch.testing.assert_close(actual.cpu(), module(*(x.cpu() for x in inputs)).detach(), atol=5e-3, rtol=5e-3)


@graph_backends
def test_any_size_in_any_order_and_nothing_remains_of_the_last(open_runner, backend):
    module = Function(lambda self, x, y: self.body(x) - y, body=mlp())
    runner = open_runner(backend, module, torch.randn(9, 8), torch.randn(9, 8))
    for rows in (100, 100, 100, 3, 3, 3, 100, 0, 2, 100):
        assert_runs(runner, module, torch.randn(rows, 8), torch.randn(8, rows).t())
    assert_runs(runner, module, *torch.randn(2 * 5 * 8 + 1, device=runner.device)[1:].view(2, 5, 8))


@graph_backends
def test_channels_last_borders_look_like_any_other(open_runner, backend):
    module, x = nn.Conv2d(3, 5, 3), torch.randn(2, 3, 6, 7)
    runner = open_runner(backend, module, x, last=("x0", "y0"))
    assert runner.prepare({"x0": x})["x0"].shape == (2, 6, 7, 3)
    assert_runs(runner, module, x)


@graph_backends
def test_integers_are_converted_or_refused_but_never_reinterpreted(open_runner, backend):
    module, keys = Function(lambda self, x: x + 1), torch.tensor([5, -7, 2**31 + 9])
    wide = open_runner(backend, module, keys)
    assert wide({"x0": keys})["y0"].tolist() == [6, -6, 2**31 + 10]
    assert wide({"x0": keys[:2].int()})["y0"].tolist() == [6, -6]
    narrow = open_runner(backend, module, keys.int())
    assert narrow({"x0": keys[:2]})["y0"].tolist() == [6, -6]
    with pytest.raises(InputError, match="x0 holds 2,147,483,657, which does not fit"):
        narrow({"x0": keys})
    with pytest.raises(InputError, match=r"x0 is torch\.float32"):
        narrow({"x0": keys.float()})


@graph_backends
def test_a_wrong_shape_is_explained(open_runner, backend):
    with pytest.raises(InputError, match=r"net/body: x0 has shape \[4, 7\]; the graph takes \['rows', 8\]"):
        open_runner(backend, mlp(), torch.randn(4, 8))({"x0": torch.randn(4, 7)})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "mend"),
    [(101, "Raise stages.body.input_shapes.x0.max"), (1, "Lower stages.body.input_shapes.x0.min")],
)
def test_a_frame_just_outside_the_profile_names_stage_axis_and_range(open_runner, rows, mend):
    runner = open_runner("tensorrt", module := mlp(), torch.randn(4, 8))
    with pytest.raises(
        InputError, match=rf"net/body: x0 has {rows} on axis 0 \('rows'\); the engine takes 2 to 100. {mend}"
    ):
        runner({"x0": torch.randn(rows, 8)})
    assert_runs(runner, module, torch.randn(100, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_the_engine_waits_for_a_slow_kernel_that_writes_its_input(open_runner, own_stream):
    runner = open_runner("tensorrt", module := mlp(), torch.randn(4, 8))
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for rows in (4, 5, 5, 5, 5, 4):  # run directly, recorded, and replayed
            x, late = torch.zeros(rows, 8, device="cuda"), torch.randn(rows, 8, device="cuda")
            torch.cuda._sleep(200_000_000)
            assert_runs(runner, module, x.copy_(late))


@pytest.mark.gpu
def test_the_reference_does_not_use_tf32():
    module, x = nn.Conv2d(256, 64, 3), torch.randn(2, 256, 32, 32)
    stage, inputs = stage_of(module, x)
    before = torch.backends.cudnn.conv.fp32_precision
    assert (TorchRunner(stage, "cuda")(inputs)["y0"].cpu() - module(x)).abs().max() < 5e-5
    assert torch.backends.cudnn.conv.fp32_precision == before
    assert not module.weight.is_cuda


@on_both
def test_cuda_that_onnx_runtime_lacks_is_an_error(open_runner):
    if has_cuda_provider():
        pytest.skip("ONNX Runtime has CUDA here")
    with pytest.raises(BackendError, match="CUDA"):
        open_runner("onnx", mlp(), torch.randn(4, 8), device="cuda")


def test_onnx_runtime_starts_no_thread_for_telemetry():
    code = (
        "import os, numpy, stagecast; threads = lambda: len(os.listdir('/proc/self/task')); before = threads();"
        "import onnxruntime; assert threads() == before"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
