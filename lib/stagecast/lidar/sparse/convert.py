"""A network of sparse layers, ours or spconv's, as a copy in our layers with its BatchNorms folded."""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stagecast.errors import DeclarationError
from stagecast.lidar.sparse.modules import (
    Form,
    SparseConv3d,
    SparseModule,
    SparseSequential,
    SparseTensor,
    SubMConv3d,
    using,
)
from stagecast.model.trees import tree_leaves

# If one of these returns the very tensor that it was given, it did nothing, unlike an in-place operator.
_MAY_DO_NOTHING = (
    torch.Tensor.contiguous,
    torch.Tensor.float,
    torch.Tensor.to,
    torch.Tensor.type_as,
    functional.dropout,
)


class _ToDense(SparseModule):
    def forward(self, x: SparseTensor) -> torch.Tensor:
        return x.dense()


def deployable_copy(network: nn.Module, example: tuple[torch.Tensor, torch.Tensor]) -> nn.Module:
    """The copy is on the CPU. `example` holds the network's arguments, for one trial pass."""
    converted = _converted(copy.deepcopy(network).cpu(), "").eval().requires_grad_(False)
    for conv, norm in _foldable_pairs(converted, example):
        _fold(conv, norm)
        _remove(converted, norm)
    return converted


def _remove(network: nn.Module, layer: nn.Module) -> None:
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if child is layer:
                setattr(parent, name, nn.Identity())


def _converted(module: nn.Module, path: str) -> nn.Module:
    for name, child in list(module.named_children()):
        setattr(module, name, _converted(child, f"{path}.{name}".lstrip(".")))
    # By name, so that spconv need not be installed.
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
    if layer.conv1x1:
        # spconv multiplies by this weight viewed as [in, out], in place of its transpose, and pads nothing.
        conv: SparseConv3d = SubMConv3d(layer.in_channels, layer.out_channels, 1, bias=False)
        matrix = layer.weight.view(layer.in_channels, layer.out_channels).t()
        conv.weight = nn.Parameter(matrix.reshape(layer.weight.shape).contiguous())
    else:
        geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
        kind = SubMConv3d if layer.subm else SparseConv3d
        conv = kind(layer.in_channels, layer.out_channels, *geometry, bias=False, indice_key=layer.indice_key)
        conv.weight = layer.weight
    conv.bias = layer.bias
    return conv


def _unsupported(layer: nn.Module, path: str) -> DeclarationError:
    return DeclarationError(
        f"layer '{path}' is spconv's {type(layer).__name__}, which stagecast cannot convert. It takes "
        "SubMConv3d, SparseConv3d, SparseSequential and ToDense."
    )


def _tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


class _Dataflow(TorchFunctionMode):
    """While it is active, it notes which functions read each tensor's values, and which last wrote them."""

    def __init__(self) -> None:
        super().__init__()
        self.readers: dict[torch.Tensor, list[Callable[..., Any]]] = defaultdict(list)
        self.writers: dict[torch.Tensor, Callable[..., Any]] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        is_query = isinstance(result, int | torch.Size | torch.dtype | torch.device)
        did_nothing = function in _MAY_DO_NOTHING and result is args[0]
        if not is_query and not did_nothing:
            for tensor in _tensors_in((args, kwargs)):
                self.readers[tensor].append(function)
            for tensor in _tensors_in(result):
                self.writers[tensor] = function
        return result


class _Convolutions(Form):
    """The eager form, which also notes each convolution's calls, and its results that have no residual or ReLU."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[SparseConv3d] = Counter()
        self.plain_results: dict[torch.Tensor, SparseConv3d] = {}

    def multiply(
        self, conv: SparseConv3d, features: torch.Tensor, table: Any, residual: torch.Tensor | None, relu: bool
    ) -> torch.Tensor:
        result = super().multiply(conv, features, table, residual, relu)
        self.calls[conv] += 1
        if residual is None and not relu:
            self.plain_results[result] = conv
        return result


def _foldable_pairs(
    network: nn.Module, example: tuple[torch.Tensor, torch.Tensor]
) -> list[tuple[SparseConv3d, nn.BatchNorm1d]]:
    """Each convolution whose result only a BatchNorm reads, with that BatchNorm. Both must run only once in a pass."""
    dataflow = _Dataflow()
    convolutions = _Convolutions()
    norm_calls: Counter[nn.BatchNorm1d] = Counter()
    norm_inputs: dict[nn.BatchNorm1d, torch.Tensor] = {}

    def note(norm: nn.BatchNorm1d, arguments: tuple[Any, ...], result: Any) -> None:
        norm_calls[norm] += 1
        # A subclass may do more than normalize, and that would be lost with it.
        only_normalizes = dataflow.writers.get(result) is functional.batch_norm
        if only_normalizes and norm.track_running_stats:
            norm_inputs[norm] = arguments[0]

    hooks = [module.register_forward_hook(note) for module in network.modules() if isinstance(module, nn.BatchNorm1d)]
    with using(convolutions), dataflow:
        returned = set(_tensors_in(network(*example)))
    for hook in hooks:
        hook.remove()

    pairs = []
    for norm, features in norm_inputs.items():
        conv = convolutions.plain_results.get(features)
        has_one_reader = dataflow.readers[features] == [functional.batch_norm] and features not in returned
        if conv is not None and has_one_reader and convolutions.calls[conv] == norm_calls[norm] == 1:
            pairs.append((conv, norm))
    return pairs


def _fold(conv: SparseConv3d, norm: nn.BatchNorm1d) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
    conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
