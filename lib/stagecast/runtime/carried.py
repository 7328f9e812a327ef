"""The context entries that a declared pipeline hands from one frame to the next."""

from collections.abc import Mapping
from typing import Any

import torch

from stagecast.errors import DeclarationError

CARRIED = "carried_entries"  # a model's method, which gives each entry's first value


class CarriedEntries:
    """Each entry stays at one address on the device, so that a CUDA graph can read it.

    The entries are written only once a frame is done, so neither recording a graph nor a failed frame changes them.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        first: Mapping[str, torch.Tensor] = getattr(model, CARRIED, dict)()
        self._first = {name: tensor.detach().to(device, copy=True) for name, tensor in first.items()}
        self._present = {name: tensor.clone() for name, tensor in self._first.items()}
        self.names = list(first)

    def entries(self) -> dict[str, torch.Tensor]:
        """Copies, since glue may work in place."""
        return {name: tensor.clone() for name, tensor in self._present.items()}

    def take_from(self, context: Mapping[str, Any]) -> None:
        for name, tensor in self._present.items():
            shape = getattr(context[name], "shape", None)
            if shape != tensor.shape:
                raise DeclarationError(
                    f"the carried entry '{name}' starts a frame as {list(tensor.shape)}, and ends it as "
                    f"{list(shape or ())}. Keep its shape fixed: pad it, and carry a count beside it."
                )
        for name, tensor in self._present.items():
            tensor.copy_(context[name])

    def reset(self) -> None:
        self.take_from(self._first)
