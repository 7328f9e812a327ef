"""Sparse convolution as the nodes of Autoware's TensorRT plugin. docs/sparse.md has their contract."""

import math
from typing import Any

import onnx
import torch
from torch.onnx import ops

from stagecast.graph.passes.graph import export_graph, import_graph, is_private, nodes_of, remove_node, values_of
from stagecast.lidar.sparse import tables
from stagecast.lidar.sparse.modules import Form, SparseConv3d, SparseTensor, epilogue
from stagecast.lidar.sparse.tables import Geometry

DOMAIN = "autoware"
PAIRS, GEMM = "GetIndicePairsImplicitGemm", "ImplicitGemm"
MASKED_IMPLICIT_GEMM = 1  # of the attribute `algo`
ACTIVATION_RELU = 1  # of `act_type`


class PluginNodes(Form):
    """Only for export: outside it these operators give placeholders."""

    def __init__(self, do_sort: bool) -> None:
        super().__init__()
        self._do_sort = do_sort

    def begin(self, x: SparseTensor) -> None:
        """The indices are symbols here."""

    def neighbours(self, x: SparseTensor, geometry: Geometry) -> tuple[torch.Tensor, Any]:
        attributes: dict[str, Any] = {
            "batch_size": x.batch_size,
            "spatial_shape": list(x.spatial_shape),
            "algo": MASKED_IMPLICIT_GEMM,
            "ksize": list(geometry.kernel),
            "stride": list(geometry.stride),
            "padding": list(geometry.padding),
            "dilation": list(geometry.dilation),
            "out_padding": [0, 0, 0],
            "subm": int(geometry.submanifold),
            "transpose": 0,
            "is_train": 0,
            "do_sort": int(self._do_sort),
        }
        rows: Any = x.indices.shape[0]
        if not geometry.submanifold:
            # The number of outputs depends on the data. This node gives the exporter such a size, and is then
            # dropped, since no other reads it.
            rows = ops.symbolic(f"{DOMAIN}::UnknownSize", [x.indices], attributes, dtype=torch.int64, shape=[]).item()
            torch._check(rows >= 2)  # the exporter treats sizes of 0 and 1 apart, and has no public way to be told
        shapes = [[rows, 4], [geometry.volume, rows], [rows, 1], [rows], []]
        indices, *pairs, _ = ops.symbolic_multi_out(
            f"{DOMAIN}::{PAIRS}", [x.indices], attributes, dtypes=[torch.int32] * 5, shapes=shapes, version=1
        )
        return indices, pairs

    def multiply(
        self, conv: SparseConv3d, features: torch.Tensor, table: Any, residual: torch.Tensor | None, relu: bool
    ) -> torch.Tensor:
        attributes: dict[str, Any] = {
            "is_subm": int(conv.submanifold),
            "is_train": 0,
            "act_alpha": 0.0,
            "act_beta": 0.0,
            "output_scale": 1.0,
            "output_add_scale": 0.0,
        }
        shape = [table[0].shape[1], len(conv.weight)]
        result = ops.symbolic(
            f"{DOMAIN}::{GEMM}",
            [features, conv.weight, *table],
            attributes,
            dtype=features.dtype,
            shape=shape,
            version=1,
        )
        if conv.bias is not None:
            result = result + conv.bias
        return epilogue(result, residual, relu)

    def dense(self, x: SparseTensor) -> torch.Tensor:
        indices = x.indices.long()
        cells = tables.keys_of(indices[:, 0], indices[:, 1:], x.spatial_shape)
        grid = x.features.new_zeros(x.batch_size * math.prod(x.spatial_shape), x.features.shape[1])
        return grid.index_put((cells,), x.features)


def fold_bias_and_relu(model: onnx.ModelProto) -> onnx.ModelProto:
    """ImplicitGemm, Add of a constant, and Relu as one node. A Relu after a residual Add stays outside."""
    graph = import_graph(model)
    without_bias = [node for node in nodes_of(graph, GEMM) if len(node.inputs) == 5]
    for node in without_bias:
        for op in ("Add", "Relu"):
            result = node.outputs[0]
            if not is_private(graph, result):
                break
            following = result.outputs[0]
            if following.op != op:
                break
            if op == "Add":
                (bias,) = (tensor for tensor in following.inputs if tensor is not result)
                if values_of(bias) is None or tuple(bias.shape) != (node.inputs[1].shape[0],):
                    break
                node.inputs.append(bias)
            else:
                node.attrs["act_type"] = ACTIVATION_RELU
            result = following.outputs[0]
            remove_node(following)
            node.outputs = [result]
    return export_graph(graph)
