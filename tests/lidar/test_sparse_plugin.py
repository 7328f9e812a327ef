"""The plugin form of sparse convolution: its nodes' contract, and their numbers through stand-ins."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from stagecast import StageContext
from stagecast.graph.export.exporter import export_stage
from stagecast.graph.precision.convert import convert_precision
from stagecast.lidar.sparse import tables
from stagecast.model.config import Onnx
from stagecast.runtime.backends.signature import Signature
from tests.lidar.test_sparse import residual_network, staged, voxels
from tests.support import operators


class GetIndicePairsImplicitGemm(OpRun):
    op_domain = "autoware"

    def _run(self, indices, *, spatial_shape, ksize, stride, padding, dilation, subm, **_):
        geometry = tables.Geometry(*(tuple(each) for each in (ksize, stride, padding, dilation)), bool(subm))
        indices = torch.from_numpy(indices)
        shape = tuple(spatial_shape)
        outputs = tables.output_indices(indices, shape, geometry)
        pairs = tables.neighbour_table(indices, shape, outputs, geometry).t().numpy()
        rows = len(outputs)
        return outputs.numpy(), pairs, np.zeros((rows, 1), "i4"), np.arange(rows, dtype="i4"), np.array(rows, "i4")


class ImplicitGemm(OpRun):
    op_domain = "autoware"

    def _run(self, features, filters, pairs, mask, order, bias=None, act_type=0, **_):
        bias = np.zeros(1, features.dtype) if bias is None else bias
        assert features.dtype == filters.dtype == bias.dtype
        assert features.dtype in (np.float32, np.float16)
        gathered = tables.look_up(torch.tensor(features).float(), torch.tensor(pairs.T)).flatten(1).numpy()
        result = gathered @ filters.reshape(len(filters), -1).T + bias
        return ((result.clip(0) if act_type == 1 else result).astype(features.dtype),)


def run_with_stand_ins(model, inputs):
    evaluator = ReferenceEvaluator(model, new_ops=[GetIndicePairsImplicitGemm, ImplicitGemm])
    return evaluator.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0]


@pytest.mark.parametrize("do_sort", [True, False])
@torch.no_grad()
def test_the_plugin_form_keeps_its_contract_and_its_numbers(do_sort):
    network = residual_network()
    glue, graph = staged(network, form="plugin", do_sort=do_sort)
    example, other = (
        glue.fn(StageContext(zip(("features", "indices"), voxels(count), strict=True))) for count in (40, 90)
    )
    exported, _ = export_stage(graph, example, Onnx())
    for precision, tolerance in (("fp32", 1e-4), ("fp16", 2e-2)):
        model = convert_precision(exported, precision, [], half_operators=graph.half_operators).model
        onnx.checker.check_model(model)
        np.testing.assert_allclose(
            run_with_stand_ins(model, other), network(*other.values()), atol=tolerance, rtol=tolerance
        )
        pairs, products = (
            [node for node in model.graph.node if node.op_type == op]
            for op in ("GetIndicePairsImplicitGemm", "ImplicitGemm")
        )
        assert [node for node in model.graph.node if node.domain] == sorted(
            [*pairs, *products], key=list(model.graph.node).index
        )
        assert [(len(node.attribute), len(node.output)) for node in pairs] == [(12, 5)] * 2
        assert {each.i for node in pairs for each in node.attribute if each.name == "do_sort"} == {int(do_sort)}
        assert [len(node.input) for node in products] == [6] * 4
        assert [any(each.name == "act_type" for each in node.attribute) for node in products] == [
            True,
            True,
            False,
            True,
        ]
        assert operators(model).count("Relu") == 1  # the one after the residual
        weights = {tensor.name: tensor for tensor in model.graph.initializer}[products[0].input[1]]
        assert (weights.dims, weights.data_type) == ([8, 3, 3, 3, 5], 1 if precision == "fp32" else 10)


@torch.no_grad()
def test_the_plugin_form_can_have_five_inputs_and_is_never_bf16_nor_captured():
    network = residual_network()
    glue, graph = staged(network, form="plugin", fuse_bias=False)
    inputs = glue.fn(StageContext(zip(("features", "indices"), voxels(40), strict=True)))
    exported, _ = export_stage(graph, inputs, Onnx())
    np.testing.assert_allclose(run_with_stand_ins(exported, inputs), network(*inputs.values()), atol=1e-4, rtol=1e-4)
    assert Signature.of(exported).waits_for_host
    for precision, expected in (("fp16", onnx.TensorProto.FLOAT16), ("bf16", onnx.TensorProto.FLOAT)):
        model = convert_precision(exported, precision, [], half_operators=graph.half_operators).model
        types = {each.name: each.data_type for each in model.graph.initializer}
        types |= {each.name: each.type.tensor_type.elem_type for each in [*model.graph.value_info, *model.graph.input]}
        products = [node for node in model.graph.node if node.op_type == "ImplicitGemm"]
        assert [(len(node.input), len(node.attribute)) for node in products] == [(5, 6)] * 4
        assert {types[name] for node in products for name in [*node.input[:2], *node.output]} == {expected}
