"""Q/DQ graphs: where the pairs go, their scales, and their types after the precision pass."""

import random
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from stagecast.errors import ConfigError, DataError
from stagecast.graph.passes.graph import element_type, import_graph, producer
from stagecast.graph.precision.convert import convert_precision
from stagecast.graph.precision.probe import RangeProbe
from stagecast.graph.quantization.calibration import BINS, threshold
from stagecast.graph.quantization.formats import FORMATS
from stagecast.graph.quantization.quantizer import Quantizer
from stagecast.graph.quantization.search import fastest_mix, retreat
from stagecast.model.config import Quantization, TensorRT
from stagecast.runtime.backends.onnx_runtime import OnnxRunner
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.backends.target import resolve_target
from stagecast.runtime.backends.tensorrt_builder import build_engine
from tests import nets
from tests.support import HAS_GPU, Function, exported, feeds_of, operators, run_onnx

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
DEQUANTIZE = "DequantizeLinear"


def calibrated(module, x, patterns=None, dynamo=False, **options):
    return Quantizer(exported(module, x, dynamo=dynamo), lambda: [feeds_of(x)], Quantization(**options), patterns)


def shipped(module, x, precision="int8", keep_fp32=(), **options):
    quantizer = calibrated(module, x, **options)
    return convert_precision(
        quantizer.quantized(precision, quantizer.candidates), "fp16", [feeds_of(x)], keep_fp32
    ).model


def relative_error(model, module, x):
    (actual,) = RangeProbe(model).run(feeds_of(x)).outputs.values()
    expected = module(x).detach().numpy()
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def nodes(model, *ops):
    return [node for node in import_graph(model).nodes if node.op in ops]


def scale_of(tensor):
    return producer(tensor, DEQUANTIZE).inputs[1].values


def assert_no_cast_in_a_chain(model):
    for pair in nodes(model, DEQUANTIZE):
        assert "Cast" not in [reader.op for reader in pair.outputs[0].outputs]
    for pair in nodes(model, "QuantizeLinear"):
        cast = producer(pair.inputs[0], "Cast")
        before = cast and (producer(cast.inputs[0], "Relu") or cast).inputs[0]
        assert not (cast and (layer := producer(before, "Conv", "Gemm")) and producer(layer.inputs[0], DEQUANTIZE))


def conv(kernel=3):
    return nn.Conv2d(16, 16, kernel, padding=kernel // 2)


STEPS = [
    lambda self, x, kept: self.a(x).relu(),
    lambda self, x, kept: (self.b(x) + kept).relu(),
    lambda self, x, kept: self.join(torch.cat([x, kept], 1)),
    lambda self, x, kept: self.up(functional.max_pool2d(x, 2)),
    lambda self, x, kept: self.up(functional.avg_pool2d(x, 2)).relu(),
    lambda self, x, kept: self.linear(x.movedim(1, 3)).movedim(3, 1),
    lambda self, x, kept: x * self.b(x).sigmoid(),
]


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_stay_close_and_build(seed, precision, tmp_path):
    steps = random.Random(seed).choices(STEPS, k=5)

    def forward(self, x):
        kept = x = self.stem(x).relu()
        for step in steps:
            x, kept = step(self, x, kept), x
        return x

    layers = {"join": nn.Conv2d(32, 16, 1), "up": nn.ConvTranspose2d(16, 16, 2, 2), "linear": nn.Linear(16, 16)}
    module, x = Function(forward, stem=conv(), a=conv(), b=conv(1), **layers), torch.randn(1, 16, 8, 8)
    model = shipped(module, x, precision, keep_fp32=["stem"] * (seed % 3 == 0))
    assert 1e-4 < relative_error(model, module, x) < (0.03 if precision == "int8" else 0.1)
    assert_no_cast_in_a_chain(model)
    for layer in nodes(model, "Conv", "ConvTranspose", "MatMul"):
        assert scale_of(layer.inputs[0]).shape == ()
        assert scale_of(layer.inputs[1]).shape == (() if layer.op == "ConvTranspose" else (16,))
    assert np.isfinite(run_onnx(model, x)[0]).all()
    if not HAS_GPU:  # the release that runs on data-centre cards has no INT8 convolution
        onnx.save(model, tmp_path / "graph.onnx")
        assert len(build_engine(tmp_path / "graph.onnx", Signature.of(model), {}, resolve_target(TensorRT()))) > 1000


def test_a_residual_sum_has_a_pair_on_its_shortcut_alone_and_shares_it():
    module = Function(lambda self, x: self.c((self.b(self.a(x).relu()) + x).relu()), a=conv(), b=conv(), c=conv())
    model = shipped(module, torch.randn(1, 16, 8, 8))
    (total,) = nodes(model, "Add")
    assert [tensor.inputs[0].op for tensor in total.inputs] == ["Conv", DEQUANTIZE]
    assert operators(model).count("QuantizeLinear") == 3
    assert {element_type(node.outputs[0]) for node in nodes(model, "Conv")} == {FLOAT16}


def test_what_a_concatenation_or_a_pooling_copies_keeps_its_scale():
    def forward(self, x):
        quiet = self.a(x)
        return self.join(functional.max_pool2d(torch.cat([quiet, 5 * self.b(quiet) + 9], 1), 2))

    model = shipped(Function(forward, a=conv(), b=conv(), join=nn.Conv2d(32, 16, 1)), torch.randn(1, 16, 8, 8))
    first, *copied = (float(scale_of(node.inputs[0])) for node in nodes(model, "Conv", "MaxPool"))
    assert len(copied) == 3
    assert first not in copied
    assert len(set(copied)) == 1


@pytest.mark.parametrize("precision", FORMATS)
def test_attention_stays_half_beside_quantized_products_in_fp32(precision):
    module, x = nn.TransformerEncoderLayer(128, 2, 64, batch_first=True), torch.randn(1, 9, 128)
    model = shipped(module, x, precision, dynamo=True)
    by_kind = {True: [], False: []}
    for node in nodes(model, "MatMul", "Gemm"):
        by_kind[bool(producer(node.inputs[1], DEQUANTIZE))].append(element_type(node.outputs[0]))
    assert by_kind == {True: [FLOAT] * 6, False: [FLOAT16] * 2}
    assert {element_type(node.outputs[0]) for node in nodes(model, "LayerNormalization", "Softmax")} == {FLOAT16}
    assert_no_cast_in_a_chain(model)


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("fault", ["zero channel", "dead relu", "tiny channel", "tiny signal"])
def test_scales_are_positive_and_survive_their_type(fault, precision):
    module, x = nn.Sequential(conv(), nn.ReLU(), conv()).requires_grad_(False), torch.randn(1, 16, 8, 8)
    if fault == "zero channel":
        module[0].weight[3] = 0
    elif fault == "dead relu":
        module[0].bias[:] = -100
    else:
        channels = slice(1) if fault == "tiny channel" else slice(None)
        module[0].weight[channels] *= 1e-7
        module[0].bias[channels] *= 1e-7
        module[2].weight[:, channels] *= 1 if fault == "tiny channel" else 1e7
    model = shipped(module, x, precision)
    assert all((node.inputs[1].values > 0).all() for node in nodes(model, DEQUANTIZE))
    assert relative_error(model, module, x) < 0.08
    assert_no_cast_in_a_chain(model)


def test_a_models_own_pairs_keep_their_scales_and_the_rest_is_half(tmp_path):
    def forward(self, x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.0313, 0, -128, 127)
        weight = torch.fake_quantize_per_tensor_affine(self.a.weight, 0.0007, 0, -128, 127)
        return self.b(functional.conv2d(x, weight, self.a.bias).tanh())

    module, x = Function(forward, a=conv(), b=conv()), torch.randn(1, 16, 8, 8)
    model = convert_precision(exported(module, x), "fp16", [feeds_of(x)]).model
    assert {float(node.inputs[1].values) for node in nodes(model, DEQUANTIZE)} == set(
        np.float32([0.0313, 0.0007]).tolist()
    )
    assert [element_type(node.outputs[0]) for node in nodes(model, "Conv")] == [FLOAT, FLOAT16]
    assert relative_error(model, module, x) < 2e-3
    assert_no_cast_in_a_chain(model)
    assert calibrated(module, x).candidates == []


def test_onnx_runtime_runs_the_pairs_as_written(tmp_path):
    module, x = nn.Sequential(conv(), nn.ReLU(), conv(), nn.ReLU(), conv()), torch.randn(1, 16, 8, 8)
    quantizer = calibrated(module, x)
    onnx.save(model := quantizer.quantized("int8", quantizer.candidates), tmp_path / "graph.onnx")
    actual = OnnxRunner("graph", tmp_path / "graph.onnx", Signature.of(model), "cpu")({"x0": x})["y0"]
    assert np.array_equal(actual.numpy(), run_onnx(model, x)[0])


def test_each_calibration_clips_where_its_method_says():
    x = torch.randn(40_000, 16)
    x[0, 0] = 30
    ranges = {
        method: calibrated(nn.Sequential(nn.Linear(16, 4)), x, calibration=method, percentile=99).input_range("0/Gemm")
        for method in ("max", "percentile", "entropy", "mse")
    }
    assert ranges["max"] == 30
    assert ranges["percentile"] == pytest.approx(2.576, abs=0.04)
    assert 3 < ranges["entropy"] < 15

    def squared_error(limit):
        return float((torch.fake_quantize_per_tensor_affine(x, limit / 127, 0, -127, 127) - x).square().sum())

    assert squared_error(ranges["mse"]) < 1.01 * min(map(squared_error, range(5, 31)))


def test_the_hundredth_percentile_clips_nothing():
    options = Quantization(calibration="percentile", percentile=100)
    # The shares of the bins can add up to just below 1.
    for seed in range(10):
        assert threshold(np.random.default_rng(seed).integers(1, 1000, BINS), 3.0, options) == 3.0


def test_smoothquant_tames_a_loud_channel():
    module, x = nets.Loud().layers, torch.randn(200, 32)
    plain, smoothed = (relative_error(shipped(module, x, smoothquant=each), module, x) for each in (None, 0.5))
    assert smoothed < 0.04 < 0.2 < plain


def test_exclusions_say_why_and_must_match():
    module, x = nn.Sequential(nn.Linear(5, 16), nn.Linear(16, 16), nn.Linear(16, 4)), torch.randn(9, 5)
    assert calibrated(module, x, {"unquantized": ["2"]}).excluded == {
        "0/Gemm": "it reads only 5 raw features",
        "2/Gemm": "config: unquantized has '2'",
    }
    with pytest.raises(ConfigError, match="unquantized: 'head' matches no node"):
        calibrated(module, x, {"unquantized": ["head"]})
    with pytest.raises(DataError, match="not finite in calibration frame 0"):
        calibrated(module, x * torch.inf)


def test_calibration_holds_one_frame_at_a_time():
    model = exported(nn.Sequential(conv(), nn.ReLU(), conv()), torch.randn(1, 16, 64, 64))

    def peak_bytes(count):
        def frames():
            return ({"x0": np.random.default_rng(n).standard_normal((1, 16, 64, 64), np.float32)} for n in range(count))

        tracemalloc.start()
        Quantizer(model, frames, Quantization(calibration="mse")).input_range("2/Conv")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(80) < 1.1 * peak_bytes(4)


@pytest.mark.parametrize("seed", range(10))
def test_the_search_returns_a_mix_that_holds_and_leaves_out_what_cannot(seed):
    generator = random.Random(seed)
    sensitivity = {layer: generator.random() for layer in range(20)} | {seed: 50}
    gain = {layer: generator.choice([1, 10]) for layer in sensitivity} | {seed: generator.choice([1, 1e6])}

    def within(limit):
        return lambda mix: sum(sensitivity[layer] ** 2 for layer in mix) <= limit

    assert set(fastest_mix(sensitivity, gain, within(20))) == set(sensitivity) - {seed}
    assert within(2)(mix := fastest_mix(sensitivity, gain, within(2)))
    assert len(mix) >= 5
    assert within(0.5)(retreat(mix, sensitivity, within(0.5)))
