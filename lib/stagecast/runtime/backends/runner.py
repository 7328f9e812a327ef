"""The contract of a runner, with the input checks that all backends share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set

import torch

from stagecast.errors import BackendError, InputError
from stagecast.model.config import ShapeRange
from stagecast.model.project import config_file
from stagecast.runtime.arrays import kind_of
from stagecast.runtime.backends.signature import Profile, Signature, TensorSpec

Tensors = dict[str, torch.Tensor]


class Runner(ABC):
    """Runs one GraphStage: tensors by name in, tensors by name out, all on `device`.

    The outputs may be reused buffers, valid until the next call.
    """

    executed_by: str
    capturable = True  # whether a CUDA graph can record its work

    def __init__(self, device: torch.device | str) -> None:
        self.device = usable_device(device)

    @abstractmethod
    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> Tensors: ...


def usable_device(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise BackendError(
            f"device '{device}' was asked for, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices. It needs an NVIDIA GPU and a CUDA build of torch."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


class GraphRunner(Runner):
    """A runner of an exported graph. `label` is `<model>/<stage>`, for messages."""

    def __init__(
        self, label: str, signature: Signature, device: torch.device | str, profile: Profile | None = None
    ) -> None:
        super().__init__(device)
        self.label = label
        self.signature = signature
        self.profile = profile or {}

    @abstractmethod
    def execute(self, inputs: Tensors) -> Tensors:
        """Run on checked, contiguous inputs that have the graph's own types and axis order."""

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        sizes = self._axis_sizes(inputs)
        # An engine takes no empty input. Such an axis is padded with zeros, and cut from the outputs again.
        empty = {axis for axis, size in sizes.items() if size == 0 and self._passes_through(axis)}
        outputs = {}
        for name, tensor in self.execute(self.prepare(inputs, empty)).items():
            spec = self.signature.outputs[name]
            if spec.channels_last:
                tensor = tensor.movedim(-1, 1)
            if empty:
                tensor = tensor[tuple(slice(0 if axis in empty else None) for axis in spec.shape)]
            outputs[name] = tensor
        return outputs

    def prepare(self, inputs: Mapping[str, torch.Tensor], empty: Set[str] = frozenset()) -> Tensors:
        """The inputs as `execute` takes them. Axes named in `empty` are padded to their minimum."""
        return {name: self._feed(name, spec, inputs[name], empty) for name, spec in self.signature.inputs.items()}

    def _axis_sizes(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, int]:
        """The size of each dynamic axis. Raises InputError if the inputs do not have the graph's shapes."""
        sizes: dict[str, int] = {}
        for name, spec in self.signature.inputs.items():
            tensor = inputs.get(name)
            if not isinstance(tensor, torch.Tensor):
                raise InputError(f"{self.label}: input {name} is a {type(tensor).__name__}; expected a tensor.")
            expected = [
                sizes.setdefault(axis, size) if isinstance(axis, str) else axis
                for axis, size in zip(spec.shape, tensor.shape, strict=False)
            ]
            if tensor.ndim != len(spec.shape) or list(tensor.shape) != expected:
                stage = self.label.rpartition("/")[2]
                known_sizes = f" with {sizes}" if sizes else ""
                raise InputError(
                    f"{self.label}: {name} has shape {list(tensor.shape)}; the graph takes {spec.shape}"
                    f"{known_sizes}. An axis that varies belongs in onnx_dynamic_axes, "
                    f"or in config's stages.{stage}.dynamic_axes."
                )
        return sizes

    def _passes_through(self, axis: str) -> bool:
        """Whether every output has the axis, so that rows added to it can be cut off again."""
        return all(axis in spec.shape for spec in self.signature.outputs.values())

    def _feed(self, name: str, spec: TensorSpec, tensor: torch.Tensor, empty: Set[str]) -> torch.Tensor:
        limits = self.profile.get(name)
        if not empty.isdisjoint(spec.shape):
            least = limits.min if limits else [1] * tensor.ndim
            axes = zip(spec.shape, tensor.shape, least, strict=True)
            tensor = tensor.new_zeros([max(low, 1) if axis in empty else size for axis, size, low in axes])
        if limits:
            check_range(self.label, name, spec, tensor, limits)
        dtype = getattr(torch, spec.dtype)
        if tensor.dtype != dtype:
            self._check_conversion(name, tensor, dtype)
        if spec.channels_last:
            tensor = tensor.movedim(1, -1)
        return tensor.to(self.device, dtype, memory_format=torch.contiguous_format).contiguous()

    def _check_conversion(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        if kind_of(tensor.dtype) != kind_of(dtype):
            raise InputError(f"{self.label}: {name} is {tensor.dtype}; the graph takes {dtype}. Convert it first.")
        if kind_of(dtype) == "integer" and torch.promote_types(tensor.dtype, dtype) != dtype:
            changed = tensor[tensor.to(dtype) != tensor]
            if changed.numel():
                raise InputError(
                    f"{self.label}: {name} holds {changed[0].item():,}, which does not fit the graph's {dtype}. "
                    f"Export it with {tensor.dtype} samples."
                )


def check_range(label: str, name: str, spec: TensorSpec, tensor: torch.Tensor, limits: ShapeRange) -> None:
    """Only the shapes of the profile were verified, so no backend takes others."""
    for axis, (size, low, high) in enumerate(zip(tensor.shape, limits.min, limits.max, strict=False)):
        if not low <= size <= high:
            model, _, stage = label.rpartition("/")
            key = f"stages.{stage}.input_shapes.{name}"
            mend = f"Raise {key}.max" if size > high else f"Lower {key}.min"
            raise InputError(
                f"{label}: {name} has {size:,} on axis {axis} ('{spec.shape[axis]}'); the engine "
                f"takes {low:,} to {high:,}. {mend} in {config_file(model)}."
            )
