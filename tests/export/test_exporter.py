import copy

import pytest
import torch
from torch import nn

from stagecast.errors import ExportError
from tests.nets import mlp
from tests.support import ROOT, Function, assert_computes, exported, on_both, operators, run_onnx, with_statistics

ROWS = {"onnx_dynamic_axes": {"x0": {0: "rows"}}}
pytestmark = [pytest.mark.parametrize("dynamo", [True, False])]


@on_both
def test_batchnorm_is_folded_on_a_copy(dynamo):
    module = with_statistics(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()))
    before = copy.deepcopy(module.state_dict())
    model = exported(module, torch.randn(1, 3, 8, 8), dynamo=dynamo, **ROWS)
    assert [node.name for node in model.graph.node] == ["0/Conv", "2/Relu"]
    assert_computes(model, module, torch.randn(5, 3, 8, 8))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert str(ROOT).encode() not in model.SerializeToString()


def test_transforms_run_in_order(dynamo):
    def replace(old, new):
        def transform(model):
            next(node for node in model.graph.node if node.op_type == old).op_type = new
            return model

        return transform

    transforms = [replace("Relu", "Tanh"), replace("Tanh", "Sigmoid")]
    assert "Sigmoid" in operators(exported(mlp(), torch.randn(2, 8), dynamo=dynamo, onnx_transforms=transforms))
    with pytest.raises(ExportError, match="returned a NoneType"):
        exported(mlp(), torch.randn(2, 8), dynamo=dynamo, onnx_transforms=[lambda model: None])


def test_unused_inputs_and_repeated_outputs_survive(dynamo):
    module = Function(lambda self, x, y: (x.relu(), x.relu(), y))
    inputs = torch.randn(3), torch.randn(2)
    assert_computes(exported(module, *inputs, dynamo=dynamo, rewrites=True), module, *inputs)


def test_a_size_taken_as_a_python_number_stays_dynamic_unless_it_is_traced(dynamo):
    graph = exported(Function(lambda self, x: x.view(len(x), -1) * 2), torch.randn(4, 2, 2), dynamo=dynamo, **ROWS)
    # The tracer bakes the size in and cannot tell, which is why verification tries a second size.
    assert run_onnx(graph, torch.randn(8, 2, 2))[0].shape == ((8, 4) if dynamo else (4, 8))


def test_a_dynamic_axis_that_the_module_fixes_is_refused(dynamo):
    if not dynamo:
        pytest.skip("the tracer does not know which sizes a module fixes")
    with pytest.raises(ExportError, match=r"(?s)stage 'graph'.*static shape of 4.*int\(\)"):
        exported(Function(lambda self, x: x + torch.ones(4, 2, 2)), torch.randn(4, 2, 2), dynamo=dynamo, **ROWS)
