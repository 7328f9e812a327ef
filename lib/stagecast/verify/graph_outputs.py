"""A graph's outputs as a task: without the rows that only pad them, and in one order."""

import numpy as np

from stagecast.model.stages import GraphStage
from stagecast.runtime.arrays import Array, library_of, to_numpy
from stagecast.runtime.backends.signature import Signature
from stagecast.runtime.records import GraphPlan
from stagecast.verify.task import Matched, Predictions, Task


class GraphOutputs(Task):
    def __init__(self, stage: GraphStage | GraphPlan, signature: Signature) -> None:
        super().__init__()
        self._capacities = stage.capacities
        self._key = stage.unordered_by
        self._signature = signature

    def match(self, sample: Predictions, reference: Predictions, test: Predictions) -> Matched:
        reference, test = self.unpadded(reference, sample), self.unpadded(test, sample)
        if self._key is None or any(reference[name].shape != test[name].shape for name in reference):
            return Matched(reference, test)
        key = self._key
        reference_keys = to_numpy(reference[key]).ravel()
        test_keys = to_numpy(test[key]).ravel()
        _, reference_places, test_places = np.intersect1d(reference_keys, test_keys, return_indices=True)
        # The key is compared as flags: which of the reference's entries the test selected too.
        xp = library_of(reference[key])
        selected = xp.asarray(np.isin(reference_keys, test_keys))
        return Matched(
            _entries(reference, reference_places) | {key: xp.ones_like(selected)},
            _entries(test, test_places) | {key: selected},
        )

    def unpadded(self, outputs: Predictions, inputs: Predictions) -> dict[str, Array]:
        """The outputs with each padded axis cut to its true size, which is among `inputs`."""
        counts: dict[int | str, int] = {
            axis: int(inputs[str(each.count)].item()) for axis, each in self._capacities.items() if each.count in inputs
        }
        trimmed = {}
        for name, tensor in outputs.items():
            axes = self._signature.outputs[name].shape[: tensor.ndim]
            trimmed[name] = tensor[tuple(slice(counts.get(axis)) for axis in axes)]
        return trimmed


def _entries(outputs: Predictions, places: np.ndarray) -> dict[str, Array]:
    return {name: tensor[..., places] for name, tensor in outputs.items()}
