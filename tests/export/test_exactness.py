"""Nothing that is only nearly redundant leaves the graph."""

import numpy as np
import onnx.parser
import pytest
import torch

from stagecast.errors import ExportError
from stagecast.graph.files import check_graph, save_model
from tests.support import Function, assert_computes, exported, run_onnx

NEARLY_REDUNDANT = {
    "epsilon": lambda x: x / (x.abs() + 1e-8),
    "epsilon first": lambda x: x / (1e-9 + x.abs()),
    "subtracted": lambda x: x - 1e-9,
    "factor": lambda x: x * 1.000001,
    "divisor": lambda x: x / 0.999999,
    "disjoint clamps": lambda x: x.clamp(0, 1).clamp(2, 3),
    "clamp below a relu": lambda x: x.clamp(-3, -1).relu(),
    "crossed bounds": lambda x: torch.maximum(torch.minimum(x, torch.tensor(-1.0)), torch.tensor(1.0)),
    "exactly one": lambda x: x * 1.0,
    "same shape": lambda x: x.expand(2, 5),
    "odd halves": lambda x: torch.cat([x[:, 2:5], x[:, 0:2]], 1),
    "accumulated everywhere": lambda x: x.index_put((torch.arange(2),), x + 1, accumulate=True),
}


@pytest.mark.parametrize("dynamo", [True, False])
def test_results_are_the_same_to_the_bit(dynamo):
    x = torch.tensor([[0.0, -0.0, 1e-9, 2.5, -7.0], [1.0, -2.0, 3.0, 1e-30, 0.5]])
    module = Function(lambda self, x: tuple(function(x) for function in NEARLY_REDUNDANT.values()))
    results = run_onnx(exported(module, x, dynamo=dynamo, rewrites=True), x)
    for name, actual, expected in zip(NEARLY_REDUNDANT, results, module(x), strict=True):
        np.testing.assert_array_equal(actual, expected, err_msg=name)


@pytest.mark.parametrize(("node", "complaint"), [("Gelu(x)", "No Op registered for Gelu"), ("Not(x)", "tensor.float")])
def test_an_invalid_graph_is_refused(tmp_path, node, complaint):
    text = f'<ir_version: 10, opset_import: ["": 19]> g (float[3] x) => (float[3] y) {{ y = {node} }}'
    save_model(onnx.parser.parse_model(text), tmp_path / "graph.onnx")
    with pytest.raises(ExportError, match=complaint):
        check_graph(tmp_path / "graph.onnx")


def test_a_saved_graph_reads_back_the_same(tmp_path):
    model = exported(torch.nn.Sequential(torch.nn.Linear(90, 70), torch.nn.Linear(70, 2)), torch.randn(3, 90))
    onnx.helper.set_model_props(model, {"key": "value"})
    save_model(model, tmp_path / "graph.onnx")
    assert onnx.load(tmp_path / "graph.onnx") == model


def test_the_branches_of_a_condition_keep_their_weights():
    def forward(self, x):
        return self.both(torch.cond(x.sum() > 0, lambda x: self.both(x), lambda x: self.one(x), (x,)))

    module, x = Function(forward, both=torch.nn.Linear(40, 40), one=torch.nn.Linear(40, 40)), torch.rand(2, 40)
    model = exported(module, x, dynamo=True)
    assert_computes(model, module, x)
    assert_computes(model, module, -x)


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_large_constant_can_be_an_output(dynamo):
    module, x = Function(lambda self, x: (x + 1, torch.arange(1000.0))), torch.rand(2)
    assert_computes(exported(module, x, dynamo=dynamo), module, x)
