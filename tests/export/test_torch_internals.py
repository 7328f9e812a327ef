"""Each private interface of torch that stagecast needs, so that a release which changes one fails here by name.

The exporter's patches for GRU and LSTM, and its trace of values, are run by test_translations and test_refusals.
"""

import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from stagecast.graph.export.plain_copy import plain_copy
from stagecast.graph.export.registry import ONNXRegistry, build_registry, one_registry
from stagecast.model.building import batchnorm_layers
from stagecast.model.config import Onnx
from stagecast.model.state import Snapshot, version_of
from stagecast.model.survey import Survey
from stagecast.model.trees import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from stagecast.model.watches import FunctionWatch, OperatorWatch
from tests.support import exported


def test_trees_are_taken_apart_and_put_together():
    tree = {"a": [1, "text"], "b": namedtuple("Pair", "first second")(2, 3)}
    assert tree_leaves(tree) == [1, "text", 2, 3]
    assert tree_unflatten(*tree_flatten(tree)) == tree
    assert tree_map_only(int, float, tree)["b"].second.is_integer()


def test_a_write_raises_a_tensors_version():
    tensor = torch.zeros(2)
    before = version_of(tensor)
    tensor[:1].add_(1)
    assert version_of(tensor) > before


def test_a_buffer_that_begins_as_none_is_restored():
    module = nn.Module()
    module.register_buffer("previous", None)
    snapshot = Snapshot(module)
    module.previous = torch.ones(1)
    snapshot.restore()
    assert module.previous is None


def test_every_kind_of_batchnorm_is_found():
    layers = [nn.BatchNorm1d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2)]
    assert batchnorm_layers(nn.Sequential(*layers, nn.InstanceNorm2d(2))) == layers


def test_products_and_attention_are_counted():
    x, watch = torch.ones(1, 2, 4, 8), FunctionWatch(lambda tensors: None)
    with OperatorWatch(watch):
        x @ x.mT
        one_product = watch.arithmetic
        functional.scaled_dot_product_attention(x, x, x)
    assert (one_product, watch.arithmetic) == (512, 3 * 512)


def test_watching_operators_does_not_import_torchs_compiler():
    program = """
import sys, torch
from stagecast.model.watches import FunctionWatch, OperatorWatch
with OperatorWatch(FunctionWatch(len)):
    torch.ones(2) + 1
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_export_takes_the_table_of_translations_that_is_kept():
    with one_registry():
        table = ONNXRegistry.from_torchlib(opset_version=Onnx().opset_version)
    before = build_registry.cache_info().hits
    exported(nn.ReLU(), torch.ones(2), dynamo=True)
    assert build_registry.cache_info().hits > before
    assert build_registry(opset_version=Onnx().opset_version) is table


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.older_stack
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script a module")
def test_a_model_with_a_scripted_module_is_surveyed():
    model = nn.Sequential(nn.Linear(2, 2), torch.jit.script(nn.BatchNorm1d(2))).eval()
    survey = Survey(model, is_sequence=True)
    survey.run({"input": torch.ones(3, 2)})
    Snapshot(model).restore()
    assert survey.roots[0].obstacle is None


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(
    "add_hook",
    [nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)],
)
def test_a_weight_that_a_hook_computes_is_a_parameter_of_the_copy(add_hook):
    layer, x = add_hook(nn.Linear(4, 4)).eval(), torch.randn(2, 4)
    plain = plain_copy(layer, shares_parameters=True)
    assert set(plain.state_dict()) == {"weight", "bias"}
    assert "weight" not in layer.state_dict()
    torch.testing.assert_close(plain(x), layer(x))
