"""Attention on the export copy, as a module or as torch's function, in the form that TensorRT fuses into one kernel.

That form is three plain projections, a query that is already scaled, and then MatMul, Softmax and MatMul
with nothing between them. If the logits would overflow fp16, the precision pass keeps them in fp32.
"""

from typing import Any

import onnx_graphsurgeon as gs
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stagecast.graph.passes.attention import attention_shares
from stagecast.graph.passes.graph import nodes_of


class FusableAttention(nn.Module):
    """Computes what the wrapped nn.MultiheadAttention does in eval mode, in the form that TensorRT fuses."""

    def __init__(self, attention: nn.MultiheadAttention) -> None:
        super().__init__()
        self.original = attention

    def __getattr__(self, name: str) -> Any:
        # nn.TransformerEncoderLayer reads its attention's attributes.
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("original"), name)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        layer = self.original
        if query.ndim != 3:
            return layer(query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        if layer.in_proj_weight is None:
            weights = [layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight]
        else:
            weights = layer.in_proj_weight.chunk(3)
        biases = (None,) * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)

        def heads(tokens: torch.Tensor, part: int, scale: float = 1.0) -> torch.Tensor:
            """The projection of the query (part 0), key (1) or value (2), as [batch, heads, tokens, features]."""
            if not layer.batch_first:
                tokens = tokens.transpose(0, 1)
            bias = biases[part]
            projected = functional.linear(tokens, weights[part] * scale, None if bias is None else bias * scale)
            return projected.reshape(projected.shape[0], -1, layer.num_heads, layer.head_dim).transpose(1, 2)

        logits = heads(query, 0, layer.head_dim**-0.5) @ heads(key, 1).transpose(2, 3)
        if attn_mask is not None:
            if attn_mask.ndim != 2:
                attn_mask = attn_mask.unflatten(0, (-1, layer.num_heads))
            logits = _masked(logits, attn_mask)
        if key_padding_mask is not None:
            logits = _masked(logits, key_padding_mask[:, None, None])
        probabilities = logits.softmax(dim=3)
        result = layer.out_proj((probabilities @ heads(value, 2)).transpose(1, 2).flatten(2))
        returned_weights = None
        if need_weights:  # if the model never reads them, their nodes are removed later
            returned_weights = probabilities.mean(dim=1) if average_attn_weights else probabilities
        if not layer.batch_first:
            result = result.transpose(0, 1)
        return result, returned_weights


class FusableProducts(TorchFunctionMode):
    """While it is active, scaled_dot_product_attention is written out."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            func = self._attend
        return func(*args, **(kwargs or {}))

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        if dropout_p or is_causal or enable_gqa:
            options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
            return functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, **options
            )
        if scale is None:
            scale = int(query.shape[-1]) ** -0.5
        logits = (query * scale) @ key.transpose(-2, -1)
        if attn_mask is None:
            return logits.softmax(dim=-1) @ value
        # Torch gives zeros for a row that sees no key, where a bare softmax gives NaN. Such a row is left
        # unmasked, and zeroed after the second product, where that is not in the way of the fusion.
        if attn_mask.dtype == torch.bool:
            sees = attn_mask.any(dim=-1, keepdim=True)
            logits = torch.where(attn_mask | ~sees, logits, -torch.inf)
        else:
            sees = (attn_mask > -torch.inf).any(dim=-1, keepdim=True)
            logits = logits + torch.where(sees, attn_mask, 0)
        return torch.where(sees, logits.softmax(dim=-1) @ value, 0)


def _masked(logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return logits.masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else logits + mask


def fuse_export_attention(root: nn.Module) -> None:
    """Replace the attention layers below `root`."""
    for parent in list(root.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.MultiheadAttention and child.bias_k is None and not child.add_zero_attn:
                setattr(parent, name, FusableAttention(child))


def count_attention(graph: gs.Graph) -> int:
    """How many attention layers TensorRT could fuse: a product, any scales and masks, a Softmax and a product."""
    return sum(any(map(_is_multiplied, attention_shares(softmax))) for softmax in nodes_of(graph, "Softmax"))


def _is_multiplied(shares: gs.Tensor) -> bool:
    return any(reader.op == "MatMul" for reader in shares.outputs)
