import random

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from stagecast.errors import ConfigError
from stagecast.graph.precision.convert import convert_precision
from stagecast.graph.precision.probe import RangeProbe
from tests import nets
from tests.support import Function, assert_good, exported, feeds_of, on_both, operators, run_onnx

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def convert(module, *inputs, precision="fp16", dynamo=False, **options):
    return convert_precision(exported(module, *inputs, dynamo=dynamo), precision, [feeds_of(*inputs)], **options)


def probe_error(converted, module, *inputs):
    (actual,) = RangeProbe(converted.model).run(feeds_of(*inputs)).outputs.values()
    return np.abs(actual - module(*inputs).detach().numpy()).max()


def island_nodes(islands, kind):
    return {name for reason, names in islands.items() if reason.startswith(kind) for name in names}


def assert_no_redundant_cast(model):
    typed = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*typed.input, *typed.value_info, *typed.output)}
    casts = [node for node in typed.node if node.op_type == "Cast"]
    assert len({(node.input[0], types[node.output[0]]) for node in casts}) == len(casts)
    for node in casts:
        assert node.input[0] in types, "a constant is cast"
        assert types[node.input[0]] != types[node.output[0]]
        assert not any(node.input[0] == other.output[0] and types[node.input[0]] in (FLOAT, FLOAT16) for other in casts)


STEPS = [
    lambda self, x, kept: self.a(x),
    lambda self, x, kept: self.b(x).relu(),
    lambda self, x, kept: x + kept,
    lambda self, x, kept: x.softmax(-1),
    lambda self, x, kept: functional.layer_norm(x, (8,)),
    lambda self, x, kept: torch.where(kept > 0, x, torch.zeros_like(x)),
    lambda self, x, kept: x * (torch.arange(x.shape[0]).float()[:, None] + 1) / x.shape[0],
    lambda self, x, kept: (x * 1e5).abs().sqrt() / 300,
    lambda self, x, kept: torch.cat([x, kept], 1)[:, 3:11],
    lambda self, x, kept: functional.interpolate(x[None], scale_factor=2.0)[0, :, ::2],
]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("seed", range(15))
def test_random_graphs_stay_valid_and_close_with_no_redundant_cast(seed, precision):
    steps = random.Random(seed).choices(STEPS, k=6)

    def forward(self, x):
        kept, x = x, self.a(x)
        for step in steps:
            x = step(self, x, kept)
        return self.b(x)

    module, x = Function(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), torch.randn(6, 8)
    model = exported(module, x, onnx_dynamic_axes={"x0": {0: "rows"}})
    converted = convert_precision(model, precision, [feeds_of(x)])
    onnx.checker.check_model(converted.model, full_check=True)
    assert_no_redundant_cast(converted.model)
    graph = converted.model.graph
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)} == {FLOAT}
    assert 0 < probe_error(converted, module, x) < (0.02 if precision == "fp16" else 0.15)


@on_both
@pytest.mark.parametrize(
    ("model", "samples", "kind", "expected", "in_sea"),
    [
        ("Overflowing", "same_rows", "overflow", {"up/Gemm", "down/Gemm"}, "after.0/Gemm"),
        ("HandWrittenNorm", "near_300", "overflow", {"Pow", "ReduceMean_2"}, "after.0/Gemm"),
        ("FloatIndex", "cells", "", {"Mul", "Add"}, "body.0/Gemm"),
        ("Offsets", "far_points", "coordinate", {"Sub", "Add"}, "body.0/Gemm"),
    ],
)
def test_what_half_precision_would_break_stays_fp32_and_the_report_says_why(
    project, model, samples, kind, expected, in_sea
):
    report = project.use(model, samples).deploy()
    assert_good(report)
    islands = report.stages[0].islands
    assert expected <= island_nodes(islands, kind)
    assert in_sea not in island_nodes(islands, "")


def test_indices_are_exact_where_nothing_overflows():
    module = Function(
        lambda self, x, yx: (self.body(x), (yx[:, 0] * 15 + yx[:, 1] * 14).mul(14).long()), body=nets.mlp()
    )
    inputs = torch.randn(200, 8), torch.randint(15, (200, 2)).float()
    converted = convert(module, *inputs)
    assert "Mul" in island_nodes(converted.islands, "index")
    np.testing.assert_array_equal(RangeProbe(converted.model).run(feeds_of(*inputs)).outputs["y1"], module(*inputs)[1])


def test_the_probe_sees_the_overflow_that_onnx_runtime_hides():
    module, x = nets.HandWrittenNorm(), nets.near_300()[0]["x"]
    blind = convert_precision(exported(module, x), "fp16", [feeds_of(x / 300)])
    assert np.abs(run_onnx(blind.model, x)[0] - module(x).detach().numpy()).max() < 0.01
    assert probe_error(blind, module, x) > 0.1
    assert probe_error(convert(module, x), module, x) < 0.01


@on_both
def test_verification_catches_an_overflow_that_calibration_did_not_see(project):
    data = {"calibrate": {"target": "tests.nets:same_rows"}, "verify": {"target": "tests.nets:near_300"}}
    report = project.use("HandWrittenNorm", data=data).deploy()
    measured = [
        check for check in report.checks if check.subject == "model" and check.test.startswith(("range", "tensorrt"))
    ]
    # An engine may fuse the square into fp32 registers, and then it is right.
    assert measured[0].status == "failed" or measured[0].test.startswith("tensorrt")
    assert (report.verdict == "failed") == (measured[0].status == "failed")
    assert report.suggestion is None


@pytest.mark.parametrize(
    "guarded",
    [
        lambda x: functional.normalize(x, dim=1),
        lambda x: x / (x.square().sum(1, keepdim=True) + 1e-12).sqrt(),
    ],
)
def test_an_epsilon_below_fp16_still_guards_its_division(guarded):
    module = Function(lambda self, x: self.b(guarded(self.a(x))), a=nn.Linear(8, 8, bias=False), b=nn.Linear(8, 8))
    assert probe_error(convert(module, torch.randn(4, 8)), module, torch.zeros(4, 8)) < 0.01


def test_a_mask_value_beyond_fp16_does_not_become_nan():
    module = Function(
        lambda self, x, hidden: self.b(self.a(x).masked_fill(hidden, -1e9).softmax(1)),
        a=nets.mlp(),
        b=nets.mlp(),
    )
    x = torch.randn(4, 8)
    assert probe_error(convert(module, x, x > 9), module, x, x < 9) < 0.01


def test_a_rigid_transform_of_far_points_is_no_layer():
    module = Function(lambda self, points, pose, origin: self.body(points @ pose - origin), body=nn.Linear(3, 8))
    inputs = 100 + torch.randn(50, 3), torch.eye(3), torch.full((3,), 100.0)
    assert probe_error(convert(module, *inputs), module, *inputs) < 0.005


def test_config_keeps_a_module_in_fp32_and_a_pattern_must_match():
    x = torch.randn(4, 8)
    assert island_nodes(convert(nets.mlp(), x, keep_fp32=["2"]).islands, "config") == {"2/Gemm"}
    with pytest.raises(ConfigError, match="'3' matches no node"):
        convert(nets.mlp(), x, keep_fp32=["3"])


def test_half_borders_need_no_cast():
    assert "Cast" not in operators(convert(nets.mlp(), torch.randn(4, 8), half_borders=["x0", "y0"]).model)


@on_both
def test_bf16_deploys(project):
    report = project.use("OneGraph", precisions=["bf16"], verification={"tolerance": 0.03}).deploy()
    assert_good(report)
    assert any("no bf16 kernels" in item for item in report.not_checked)
    model = onnx.load("results/net/bf16/body.onnx")
    assert {tensor.data_type for tensor in model.graph.initializer} == {onnx.TensorProto.BFLOAT16}


@pytest.mark.parametrize("is_residual", [True, False])
def test_a_tiny_branch_stays_fp32_only_where_no_larger_signal_hides_it(is_residual):
    def forward(self, x):
        branch = (self.body(x) * torch.full((8,), 1e-6)).view(-1, 2, 4)
        return self.after(x + branch.flatten(1) if is_residual else branch.flatten(1) * 1e4 * 100)

    module, x = Function(forward, body=nn.Linear(8, 8), after=nn.Linear(8, 8)), torch.randn(50, 8)
    converted = convert(module, x)
    assert bool(island_nodes(converted.islands, "underflow")) != is_residual
    assert probe_error(converted, module, x) < 0.005


def test_a_mask_on_logits_is_no_coordinate():
    mask = torch.full((8, 8), -100.0).triu(1)
    module = Function(lambda self, x: (self.body(x) + mask).view(2, 4, 8).softmax(-1), body=nn.Linear(8, 8))
    converted = convert(module, x := torch.randn(8, 8))
    assert not island_nodes(converted.islands, "coordinate")
    assert probe_error(converted, module, x) < 0.002


def gelu_layer():
    return Function(lambda self, x: functional.gelu(self.linear(x)), linear=nn.Linear(1, 1))


@pytest.mark.parametrize("dynamo", [False, True])
def test_gelu_by_a_sigmoid_is_as_accurate_in_fp16_as_by_erf(dynamo):
    module = gelu_layer()
    nn.init.ones_(module.linear.weight)
    nn.init.zeros_(module.linear.bias)
    every_half = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.float16).float()
    x = every_half[every_half.abs() < 10_000][:, None]
    errors = {}
    for rewrite in (False, True):
        converted = convert(module, x.clamp(-8, 8), dynamo=dynamo, rewrite=rewrite)
        assert ("Erf" in operators(converted.model)) != rewrite
        (actual,) = RangeProbe(converted.model).run(feeds_of(x)).outputs.values()
        errors[rewrite] = ((torch.tensor(actual) - module(x).detach()).abs() / x.abs().clamp(min=1)).flatten()
    assert errors[True].max() < 1e-3
    assert errors[True].norm() < errors[False].norm()


@pytest.mark.parametrize(
    "curve",
    [
        lambda x: 1 + torch.erf(x),
        lambda x: (1 + torch.erf(x * 2**-0.5)) / 2,
        lambda x: 0.5 * (1 + torch.erf(2**0.5 / x)),
        lambda x: 2 / (1 + torch.erf(x.abs() / 3)),
        lambda x: (total := 1 + torch.erf(x / 2**0.5)) * 0.5 + total,
    ],
)
def test_only_gelus_own_factors_are_taken_into_the_sigmoid(curve):
    module = Function(lambda self, x: self.last(curve(self.first(x))), first=nn.Linear(4, 8), last=nn.Linear(8, 4))
    converted = convert(module, x := torch.randn(50, 4), rewrite=True)
    assert converted.rewrites["erf_as_sigmoid"] == 1
    assert probe_error(converted, module, x) < 0.01


def test_gelu_in_an_island_stays_exact():
    converted = convert(gelu_layer(), torch.randn(9, 1), keep_fp32=["*Erf*"], rewrite=True)
    assert "Erf" in operators(converted.model)
