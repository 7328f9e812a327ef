"""A graph that gives its proposals as Autoware's BEVFusion node reads them, compared by their boxes.

Rounding reorders the proposals, and the outputs do not say which is which. `stagecast verify` uses this without torch.
"""

from collections.abc import Sequence

import numpy as np

from stagecast.lidar.detection import Detection3D
from stagecast.model.stages import BoxSelection
from stagecast.runtime.arrays import to_numpy
from stagecast.verify.task import Matched, Predictions


class ProposalBoxes(Detection3D):
    """No box suppresses another here, since the node's own parameters decide that."""

    def __init__(
        self,
        model: object,
        origin: Sequence[float],
        cell_size: Sequence[float],
        score_threshold: float,
        rival_distance: float,
    ) -> None:
        super().__init__(model)
        self._origin, self._cell_size = origin, cell_size
        self.selection = BoxSelection(score_threshold, None, rival_distance)

    def match(self, sample: Predictions, reference: Predictions, test: Predictions) -> Matched:
        return super().match(sample, self._boxes(reference), self._boxes(test))

    def _boxes(self, outputs: Predictions) -> Predictions:
        values = to_numpy(outputs["bbox_pred"], float).T
        scores = to_numpy(outputs["score"], float)
        centers = values[:, :2] * self._cell_size + self._origin
        yaws = np.arctan2(values[:, 6], values[:, 7])
        boxes = np.column_stack([centers, values[:, 2], np.exp(values[:, 3:6]), yaws, values[:, 8:]])
        kept = ~(scores <= self.selection.score_threshold)  # a NaN stays, to be reported
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": to_numpy(outputs["label_pred"])[kept]}
