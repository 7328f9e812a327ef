"""A network of sparse layers, ours or spconv's, as a copy in our layers with its BatchNorms folded."""

import copy
from collections import Counter, OrderedDict
from typing import Any

import torch
from torch import nn

from stagecast.errors import DeclarationError
from stagecast.lidar.sparse.modules import SparseConv3d, SparseModule, SparseSequential, SparseTensor, SubMConv3d


class _ToDense(SparseModule):
    def forward(self, x: SparseTensor) -> torch.Tensor:
        return x.dense()


def deployable_copy(network: nn.Module, example: tuple[torch.Tensor, torch.Tensor]) -> nn.Module:
    """On the CPU. Folding comes before any form sees a layer, so that each form carries the bias."""
    converted = _converted(copy.deepcopy(network).cpu(), "").eval().requires_grad_(False)
    for conv, norm in _foldable_pairs(converted, example):
        _fold(conv, norm)
        for parent in list(converted.modules()):
            for name in [name for name, child in parent.named_children() if child is norm]:
                setattr(parent, name, nn.Identity())
    return converted


def _converted(module: nn.Module, path: str) -> nn.Module:
    for name, child in list(module.named_children()):
        setattr(module, name, _converted(child, f"{path}.{name}".lstrip(".")))
    bases = {kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("spconv.")}
    if "SparseConvolution" in bases:
        return _from_spconv(module, path)
    if "SparseSequential" in bases:
        return SparseSequential(OrderedDict(module.named_children()))
    if "ToDense" in bases:
        return _ToDense()
    if type(module).__module__.startswith("spconv."):
        raise _unsupported(module, path)
    return module


def _from_spconv(layer: Any, path: str) -> SparseConv3d:
    if layer.ndim != 3 or layer.transposed or layer.inverse or layer.groups != 1:
        raise _unsupported(layer, path)
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    kind = SubMConv3d if layer.subm else SparseConv3d
    conv = kind(layer.in_channels, layer.out_channels, *geometry, bias=False, indice_key=layer.indice_key)
    conv.weight, conv.bias = layer.weight, layer.bias
    if layer.conv1x1:
        # spconv multiplies by this weight viewed as [in, out], in place of its transpose, and pads nothing.
        conv = SubMConv3d(layer.in_channels, layer.out_channels, 1, bias=False)
        matrix = layer.weight.view(layer.in_channels, layer.out_channels).t()
        conv.weight, conv.bias = nn.Parameter(matrix.reshape(layer.weight.shape).contiguous()), layer.bias
    return conv


def _unsupported(layer: nn.Module, path: str) -> DeclarationError:
    return DeclarationError(
        f"layer '{path}' is spconv's {type(layer).__name__}, which stagecast cannot convert. It takes "
        "SubMConv3d, SparseConv3d, SparseSequential and ToDense."
    )


def _foldable_pairs(
    network: nn.Module, example: tuple[torch.Tensor, torch.Tensor]
) -> list[tuple[SparseConv3d, nn.BatchNorm1d]]:
    """Convolutions whose result only a BatchNorm reads, found in the autograd graph of one pass."""
    calls: Counter[nn.Module] = Counter()
    inputs: dict[nn.Module, Any] = {}

    def note(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        calls[module] += 1
        inputs[module] = getattr(arguments[0], "grad_fn", None)

    layers = [module for module in network.modules() if isinstance(module, SparseConv3d | nn.BatchNorm1d)]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    convs = {id(layer.weight.requires_grad_()): layer for layer in layers if isinstance(layer, SparseConv3d)}
    with torch.enable_grad():
        returned = network(*example)
    for hook in hooks:
        hook.remove()
    network.requires_grad_(False)

    frontier = [tensor.grad_fn for tensor in torch.utils._pytree.tree_leaves(returned)]
    readers = Counter(frontier)
    while frontier:
        for earlier, _ in getattr(frontier.pop(), "next_functions", ()):
            readers[earlier] += 1
            frontier += [earlier] * (readers[earlier] == 1)

    pairs = []
    for norm, product in inputs.items():
        if isinstance(norm, nn.BatchNorm1d) and norm.track_running_stats and calls[norm] == readers[product] == 1:
            conv = convs.get(id(_weight_of(product)))
            pairs += [(conv, norm)] if conv and calls[conv] == 1 else []
    return pairs


def _weight_of(product: Any) -> torch.Tensor | None:
    """The parameter behind the last operand of a matrix product's autograd node."""
    if product is None or not product.name().startswith(("Mm", "Addmm")):
        return None
    while product is not None and product.next_functions:
        product = product.next_functions[-1][0]
    return getattr(product, "variable", None)


def _fold(conv: SparseConv3d, norm: nn.BatchNorm1d) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
    conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
