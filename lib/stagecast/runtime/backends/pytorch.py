"""Runners of a stage's own modules."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from stagecast.model.config import float_precision
from stagecast.model.stages import GraphStage
from stagecast.runtime.backends.runner import Runner, Tensors

HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@contextmanager
def true_fp32() -> Iterator[None]:
    """TF32 keeps 10 bits of a product's operands, as fp16 does, so a reference must not use it."""
    switches: Any = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, setting in zip(switches, before, strict=True):
            switch.fp32_precision = setting


def autocast_dtype(device: torch.device) -> torch.dtype:
    """The precision in which an accelerated module is asked to compute."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def on_device(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """The module if it is there already, else a copy: moving it would move the caller's model."""
    if all(tensor.device == device for tensor in (*module.parameters(), *module.buffers())):
        return module
    return copy.deepcopy(module).to(device)


class TorchRunner(Runner):
    """The declared module, in fp32."""

    def __init__(self, stage: GraphStage, device: torch.device | str) -> None:
        super().__init__(device)
        self._stage = stage
        self._module = on_device(stage.module, self.device).eval()
        self.executed_by = f"PyTorch {torch.__version__} on {self.device.type}"

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        arguments = [inputs[name].to(self.device) for name in self._stage.inputs]
        # An earlier engine may have handed its output over in half precision.
        arguments = [tensor.float() if tensor.dtype in HALF_DTYPES.values() else tensor for tensor in arguments]
        with torch.no_grad(), true_fp32():
            return self._stage.name_outputs(self._module(*arguments))


class AcceleratedRunner(Runner):
    """A stage's hand-tuned module. It learns the precision from `torch.autocast`."""

    def __init__(self, stage: GraphStage, precision: str, device: torch.device | str) -> None:
        super().__init__(device)
        assert stage.accelerated is not None
        self._stage = stage
        self._module = on_device(stage.accelerated, self.device).eval()
        self._half = HALF_DTYPES.get(float_precision(precision))
        self.executed_by = f"accelerated module {type(self._module).__name__} on {self.device.type}"

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        arguments = [inputs[name].to(self.device) for name in self._stage.inputs]
        # Autocast's weight cache is freed on exit, so a CUDA graph must not point into it.
        autocast = torch.autocast(self.device.type, self._half, enabled=bool(self._half), cache_enabled=False)
        with torch.no_grad(), autocast:
            outputs = self._stage.name_outputs(self._module(*arguments))
        # As from an engine, only the outputs in `half_borders` stay in half precision.
        return {
            name: tensor.float() if tensor.dtype == self._half and name not in self._stage.half_borders else tensor
            for name, tensor in outputs.items()
        }
