"""Running a graph on NumPy arrays, for a machine without torch. Each call copies to the GPU and back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from stagecast.runtime.backends.cuda_driver import new_stream, use_first_device
from stagecast.runtime.backends.gpus import visible_gpus
from stagecast.runtime.backends.signature import Signature, TensorSpec
from stagecast.runtime.backends.target import Target
from stagecast.runtime.backends.tensorrt_engine import Engine

Arrays = dict[str, np.ndarray]


class ArrayRunner(ABC):
    """Runs one graph on arrays. It checks no input: it is given only a bundle's frames, which the workflow checked."""

    executed_by: str

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    @abstractmethod
    def execute(self, inputs: Arrays) -> Arrays:
        """Run on contiguous inputs that have the graph's own types and axis order."""

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        feeds = {}
        for name, spec in self.signature.inputs.items():
            stored = inputs[name].transpose(spec.stored_order(range(len(spec.shape))))
            feeds[name] = stored.astype(_numpy_type(spec), order="C")
        outputs = self.execute(feeds)
        return {
            name: outputs[name].transpose(spec.module_order(range(len(spec.shape))))
            for name, spec in self.signature.outputs.items()
        }


class TensorRTArrayRunner(ArrayRunner):
    def __init__(
        self, label: str, path: Path, signature: Signature, target: Target, plugin_libraries: Sequence[Path] = ()
    ) -> None:
        super().__init__(signature)
        target.check_machine()
        use_first_device()
        self._context = Engine(label, path, target, plugin_libraries).new_context(specialize=False)
        self.executed_by = f"{target.package} {target.version} on {visible_gpus()[0].name}"

    def execute(self, inputs: Arrays) -> Arrays:
        context = self._context
        specs = self.signature.outputs
        shapes = context.resize({name: array.shape for name, array in inputs.items()}, specs)
        outputs = {name: np.empty(shape, _numpy_type(specs[name])) for name, shape in shapes.items()}
        with new_stream() as stream:
            addresses = {name: stream.upload(array) for name, array in inputs.items()}
            addresses |= {name: stream.allocate(array.nbytes) for name, array in outputs.items()}
            for name, address in addresses.items():
                context.bind(name, address)
            scratch_size = context.scratch_size()
            context.use_scratch(stream.allocate(scratch_size), scratch_size)
            context.enqueue(stream.handle)
            for name, array in outputs.items():
                stream.download(addresses[name], array)
        return outputs


def _numpy_type(spec: TensorSpec) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, spec.dtype, spec.dtype))
