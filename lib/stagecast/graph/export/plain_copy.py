"""The copy of a module that is exported. A weight that is computed for each call is a plain parameter in it."""

import copy

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def plain_copy(module: torch.nn.Module, shares_parameters: bool) -> torch.nn.Module:
    shared = module.parameters() if shares_parameters else ()
    copies: dict[int, torch.Tensor] = {id(each): copy.copy(each) for each in shared if type(each) is torch.nn.Parameter}
    # deepcopy refuses a tensor that was computed from parameters.
    attributes = (value for each in module.modules() for value in vars(each).values())
    copies |= {id(each): each.detach() for each in attributes if isinstance(each, torch.Tensor) and not each.is_leaf}
    result = copy.deepcopy(module, copies).eval()
    for layer in list(result.modules()):
        _fold_hooks(layer)
        if parametrize.is_parametrized(layer):
            _fold_parametrizations(layer)
    return result


def _fold_hooks(layer: torch.nn.Module) -> None:
    """torch's own `remove` functions find their hooks in the same private dict."""
    for key, hook in list(layer._forward_pre_hooks.items()):
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
            hook.remove(layer)
            del layer._forward_pre_hooks[key]


def _fold_parametrizations(layer: torch.nn.Module) -> None:
    """`remove_parametrizations` would change the layer's class, which the copy shares with the model."""
    names = [name for name, _ in layer.get_submodule("parametrizations").named_children()]
    weights = {name: getattr(layer, name).detach() for name in names}
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer.parametrizations
    for name, weight in weights.items():
        layer.register_parameter(name, torch.nn.Parameter(weight))
