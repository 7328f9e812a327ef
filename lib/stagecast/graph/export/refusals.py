"""Calls that would export to a graph with other results, and that have no translation of our own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Call:
    """The arguments of one call, each of which may have come by position or by name."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def input(self) -> torch.Tensor:
        return self.args[0] if self.args else next(iter(self.kwargs.values()))

    def each(self, position: int, name: str, default: int) -> list[Any]:
        """An argument that is one number, or one for each axis."""
        value = self.get(position, name, default)
        return list(value) if isinstance(value, Sequence) else [value]


@dataclass(frozen=True)
class Refusal:
    """`reason` continues a sentence that begins with the function's name."""

    names: Sequence[str]
    reason: str
    when: Callable[[Call], Any] = lambda call: True
    only_tracing: bool = False

    def applies(self, call: Call, tracing: bool) -> bool:
        return (tracing or not self.only_tracing) and bool(self.when(call))


def _pads_past_its_stride(call: Call) -> bool:
    paddings = call.each(5, "output_padding", 0)
    strides = call.each(3, "stride", 1)
    axes = call.get(1, "weight").ndim - 2
    return any(paddings[axis % len(paddings)] >= strides[axis % len(strides)] for axis in range(axes))


def _crops_and_copies(call: Call) -> bool:
    crops = any(isinstance(size, int) and size < 0 for size in call.get(1, "pad"))
    return crops and call.get(2, "mode", "constant") != "constant"


def _puts_rows_by_mask(call: Call) -> bool:
    masks = [index for index in call.get(1, "indices") if index.dtype == torch.bool]
    return any(mask.ndim < call.input.ndim for mask in masks) and call.get(2, "values").ndim > 0


RANDOM = "is random here, so no backend can match the model. Turn that off in eval mode"
TRACING = "is translated wrongly by the tracing exporter. Set onnx.dynamo to true"

REFUSALS = (
    Refusal(
        ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"),
        RANDOM,
        lambda call: call.get(1, "p") and call.get(2, "training", call.kwargs.get("train")),
    ),
    Refusal(("randint",), RANDOM),
    Refusal(("rrelu",), RANDOM, lambda call: call.get(3, "training")),
    Refusal(("scaled_dot_product_attention",), RANDOM, lambda call: call.get(4, "dropout_p")),
    Refusal(
        ("multi_head_attention_forward",), RANDOM, lambda call: call.get(10, "dropout_p") and call.get(13, "training")
    ),
    Refusal(
        ("batch_norm",),
        "is in training mode, where it changes its own statistics. Use it in eval mode",
        lambda call: call.get(5, "training") and call.get(1, "running_mean") is not None,
    ),
    Refusal(
        (
            "native_batch_norm",
            "_native_batch_norm_legit",
            "_upsample_bilinear2d_aa",
            "_scaled_dot_product_flash_attention_for_cpu",
        ),
        "is a part of torch's insides that exports with other results. Call torch.nn.functional",
    ),
    Refusal(
        ("avg_pool2d", "avg_pool3d"),
        "loses divisor_override in the export. Multiply the average by a factor",
        lambda call: call.get(6, "divisor_override"),
    ),
    Refusal(
        ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        "has an output_padding of its stride or more, which ONNX Runtime rejects. Pad the result",
        _pads_past_its_stride,
    ),
    Refusal(("pad",), "is given a negative size, which only mode='constant' exports. Slice first", _crops_and_copies),
    Refusal(
        ("matrix_power", "linalg.matrix_power"),
        "to the power 0 loses its batch axes in the export. Expand torch.eye",
        lambda call: call.get(1, "n") == 0,
    ),
    Refusal(
        ("linear_cross_entropy",),
        "with no batch axis exports to a graph that ONNX Runtime rejects. Add one",
        lambda call: call.input.ndim == 1,
    ),
    Refusal(
        ("logit", "special.logit"),
        "has an eps above 0.5, where the export clamps to the other bound. Use a smaller one",
        lambda call: (call.get(1, "eps") or 0) > 0.5,
    ),
    Refusal(
        ("grid_sample",),
        "of a volume with mode='bicubic' exports to a graph that ONNX Runtime rejects. Use mode='bilinear'",
        lambda call: call.input.ndim == 5 and call.get(2, "mode") == "bicubic",
    ),
    Refusal(("logcumsumexp", "special.log_ndtr"), "underflows to -inf as exported. Write it in a stable form"),
    Refusal(
        ("binary_cross_entropy", "multilabel_soft_margin_loss"),
        "loses digits as exported. Write it with log1p or logsigmoid",
    ),
    Refusal(
        ("embedding", "embedding_bag"),
        "has a max_norm, with which it changes its own weights. Normalize them once",
        lambda call: call.kwargs.get("max_norm") is not None,
    ),
    Refusal(
        ("cumsum", "gather", "scatter", "scatter_add", "scatter_reduce", "index_copy", "index_fill", "squeeze", "topk"),
        "is given an axis of a tensor that has none, which ONNX lacks. Reshape it to one element first",
        lambda call: call.input.ndim == 0 and len(call.args) + len(call.kwargs) > 1,
    ),
    Refusal(
        ("cdist",),
        f"with p other than 2, or with inputs of different ranks, {TRACING}",
        lambda call: call.get(2, "p", 2) != 2 or call.input.ndim != call.get(1, "x2").ndim,
        only_tracing=True,
    ),
    Refusal(
        ("std", "var", "std_mean", "var_mean"),
        f"with a fractional correction {TRACING}",
        lambda call: (call.kwargs.get("correction") or 0) % 1,
        only_tracing=True,
    ),
    Refusal(
        ("conv1d", "conv2d", "conv3d"),
        f"with padding='same' and a dilation {TRACING}",
        lambda call: call.get(4, "padding") == "same" and set(call.each(5, "dilation", 1)) != {1},
        only_tracing=True,
    ),
    Refusal(
        ("addcmul", "log10", "nan_to_num", "linalg.vector_norm"),
        f"of a tensor with no axes {TRACING}",
        lambda call: call.input.ndim == 0,
        only_tracing=True,
    ),
    Refusal(
        ("linalg.norm",),
        f"with keepdim and no dim {TRACING}",
        lambda call: call.get(3, "keepdim") and call.get(2, "dim") is None,
        only_tracing=True,
    ),
    Refusal(
        ("std", "var", "std_mean", "var_mean"),
        f"with keepdim and no dim {TRACING}",
        lambda call: call.get(3, "keepdim") and call.get(1, "dim") is None,
        only_tracing=True,
    ),
    Refusal(
        ("masked_select", "masked_scatter"),
        f"with a mask of another shape {TRACING}",
        lambda call: call.input.shape != call.get(1, "mask").shape,
        only_tracing=True,
    ),
    Refusal(("index_put",), f"with a mask and a row of values {TRACING}", _puts_rows_by_mask, only_tracing=True),
    Refusal(("scatter_reduce",), TRACING, lambda call: call.get(4, "reduce") != "mean", only_tracing=True),
    Refusal(
        ("unique",),
        f"with return_inverse over several axes {TRACING}",
        lambda call: call.kwargs.get("return_inverse") and call.kwargs.get("dim") is None and call.input.ndim != 1,
        only_tracing=True,
    ),
    Refusal(
        ("unique",), f"with sorted=False {TRACING}", lambda call: not call.get(1, "sorted", True), only_tracing=True
    ),
    Refusal(("linspace",), f"of one step {TRACING}", lambda call: call.get(2, "steps") == 1, only_tracing=True),
    Refusal(
        ("embedding_bag", "pairwise_distance", "kl_div", "triplet_margin_with_distance_loss", "linear_cross_entropy"),
        TRACING,
        only_tracing=True,
    ),
)
