"""What the exporters get wrong on their own: right on ONNX Runtime, and accepted by TensorRT."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.export.engines import built
from tests.support import Function, assert_computes, exported, operators, run_onnx

IMAGES = {"onnx_dynamic_axes": {"x0": {2: "height", 3: "width"}}}
pytestmark = [pytest.mark.parametrize("dynamo", [True, False])]


def test_atan2_is_right_in_every_octant_and_at_signed_zeros(dynamo, tmp_path):
    values = [sign * size for size in (0.0, 1e-30, 0.3, 1.0, 7.0, 1e30, math.inf) for sign in (1, -1)]
    y, x = torch.tensor(list(itertools.product(values, values))).T.contiguous()
    module = Function(lambda self, y, x: (torch.atan2(y, x), y.arctan2(other=x), y.clone().atan2_(x)))
    model = exported(module, torch.randn_like(y), torch.randn_like(x), dynamo=dynamo)
    for result in run_onnx(model, y, x):
        np.testing.assert_allclose(result, torch.atan2(y, x), rtol=3e-7)
    assert built(model, tmp_path)


def test_small_values_keep_their_digits(dynamo, tmp_path):
    functions = [torch.log1p, torch.special.expm1, nn.ELU(0.5), nn.CELU(2.0), nn.SELU(), functional.logsigmoid]
    module = Function(lambda self, x: tuple(function(x) for function in functions))
    x = torch.cat([torch.logspace(-20, 1.5, 400), -torch.logspace(-20, -0.01, 400)])
    model = exported(module, x, dynamo=dynamo)
    for actual, expected in zip(run_onnx(model, x), module(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-6)
    assert built(model, tmp_path)


def test_an_activation_in_place_changes_its_input(dynamo):
    def forward(self, x):
        hidden = x * 2
        functional.elu(hidden, inplace=True)
        return hidden

    assert_computes(exported(Function(forward), x := torch.randn(9), dynamo=dynamo), Function(forward), x)


def test_fractional_steps_are_counted_as_pytorch_counts_them(dynamo, tmp_path):
    module = Function(lambda self, x: (x + torch.arange(0.1, -7.9, -4.0), x + torch.arange(-51.2, 51.2, step=0.01)))
    model = exported(module, x := torch.zeros(1), dynamo=dynamo)
    assert_computes(model, module, x, tolerance=1e-6)
    assert built(model, tmp_path)


def test_floor_division_rounds_down_also_for_sizes(dynamo, tmp_path):
    module = Function(lambda self, x: (x // 2, x.long() // 3, 7 // x, x[: -(-x.shape[0] // 4)], x.data * 2))
    model = exported(module, x := 9 * torch.randn(8), dynamo=dynamo, onnx_dynamic_axes={"x0": {0: "rows"}})
    assert_computes(model, module, 9 * torch.randn(13))
    assert built(model, tmp_path, x)


def test_adaptive_pooling_is_right_at_every_size(dynamo, tmp_path):
    def forward(self, x):
        pyramid = [functional.interpolate(functional.adaptive_avg_pool2d(x, size), x.shape[2:]) for size in (1, 3, 6)]
        others = [functional.adaptive_max_pool2d(x, (5, None)), functional.adaptive_max_pool2d(x, 1)]
        others += [functional.adaptive_avg_pool1d(x[0], 4), functional.interpolate(x, (4, 7), mode="area")]
        return *pyramid, *others

    module, example = Function(forward), torch.randn(1, 2, 36, 48)
    model = exported(module, example, dynamo=dynamo, rewrites=True, **IMAGES)
    for height in range(2, 130):
        assert_computes(model, module, torch.randn(1, 2, height, 131 - height), tolerance=1e-5)
    assert built(model, tmp_path, example)


def test_resizing_is_right_at_every_size(dynamo, tmp_path):
    def forward(self, x):
        sized = [functional.interpolate(x, (123, 30), mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
        scaled = [functional.interpolate(x, scale_factor=factor) for factor in (0.6, 2.0, 3.0)]
        # For results above 128 cells in height and width together, PyTorch's own kernels disagree in this mode.
        return *sized, *scaled, functional.interpolate(x, (41, 30), mode="nearest-exact")

    module, example = Function(forward), torch.randn(1, 2, 6, 10)
    model = exported(module, example, dynamo=dynamo, **IMAGES)
    for height in range(2, 60):
        assert_computes(model, module, torch.randn(1, 2, height, 61 - height))
    assert built(model, tmp_path, example)


@pytest.mark.parametrize("include_self", [True, False])
def test_a_scattered_mean_is_a_mean(dynamo, include_self):
    module = Function(lambda self, x, to, y: x.scatter_reduce(0, to, y, "mean", include_self=include_self))
    inputs = torch.randn(4), torch.tensor([0, 0, 2, 2, 2]), torch.randn(5)
    assert_computes(exported(module, *inputs, dynamo=dynamo), module, *inputs)


def test_global_pooling_stays_one_reduction(dynamo):
    model = exported(nn.AdaptiveAvgPool2d(1), torch.randn(1, 2, 5, 7), dynamo=dynamo, **IMAGES)
    assert operators(model) in (["ReduceMean"], ["GlobalAveragePool"])


def test_sampling_a_volume_raises_the_opset(dynamo):
    module = Function(lambda self, x, grid: functional.gelu(functional.grid_sample(x, grid, align_corners=False)))
    inputs = torch.randn(1, 2, 3, 4, 5), torch.rand(1, 2, 2, 2, 3) * 2 - 1
    model = exported(module, *inputs, dynamo=dynamo)
    assert model.opset_import[0].version == 20
    assert_computes(model, module, *inputs)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_takes_sequences_of_any_length(dynamo, kind, tmp_path):
    module = Function(lambda self, x: self.layer(x)[0].flatten(1), layer=kind(4, 6, batch_first=True))
    x = torch.randn(3, 5, 4)
    model = exported(module, x, dynamo=dynamo, onnx_dynamic_axes={"x0": {0: "tracks", 1: "steps"}})
    assert not any(dim.HasField("dim_value") for dim in model.graph.output[0].type.tensor_type.shape.dim)
    assert_computes(model, module, torch.randn(2, 9, 4))
    assert built(model, tmp_path, x)
