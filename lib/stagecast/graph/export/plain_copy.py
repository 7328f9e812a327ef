"""The copy of a module that is exported. Weights that the module computes for each call become plain parameters."""

import copy
from contextlib import suppress

import torch
from torch.nn.utils import parametrize, prune, remove_spectral_norm, remove_weight_norm


def plain_copy(module: torch.nn.Module, shares_parameters: bool) -> torch.nn.Module:
    """With `shares_parameters`, the copy's parameters use the memory of the module's."""
    copies: dict[int, torch.Tensor] = {}  # deepcopy's memo: what it takes as the copy of each object
    if shares_parameters:
        copies = {id(each): copy.copy(each) for each in module.parameters() if type(each) is torch.nn.Parameter}
    for layer in module.modules():
        for tensor in _tensor_attributes(layer).values():
            if not tensor.is_leaf:  # deepcopy refuses a tensor that was computed from parameters
                copies[id(tensor)] = tensor.detach()
    result = copy.deepcopy(module, copies).eval()
    for layer in list(result.modules()):
        _fold_hooks(layer)
        if parametrize.is_parametrized(layer):
            _fold_parametrizations(layer)
    return result


def _tensor_attributes(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those that are neither parameters nor buffers."""
    return {name: value for name, value in vars(layer).items() if isinstance(value, torch.Tensor)}


def _fold_hooks(layer: torch.nn.Module) -> None:
    """Pruning and the older weight norms keep their weight as a plain attribute, which a hook computes."""
    for remove in (prune.remove, remove_weight_norm, remove_spectral_norm):
        for name in _tensor_attributes(layer):
            with suppress(ValueError):  # this attribute has no such hook
                remove(layer, name)


def _fold_parametrizations(layer: torch.nn.Module) -> None:
    """`remove_parametrizations` would change the layer's class, which the copy shares with the model."""
    names = [name for name, _ in layer.get_submodule("parametrizations").named_children()]
    weights = {name: getattr(layer, name).detach() for name in names}
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer.parametrizations
    for name, weight in weights.items():
        layer.register_parameter(name, torch.nn.Parameter(weight))
