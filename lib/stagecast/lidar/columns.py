"""From the columns that a recording holds to the features that a model takes."""

from collections.abc import Sequence

import numpy as np

from stagecast.errors import DataError, choices

FEATURES = ("x", "y", "z", "intensity", "time")
MOST_POINTS = 50_000_000
LONGEST_TIME_LAG = 5.0  # seconds; ten sweeps span half of one
USUAL_INTENSITY_MAX = 255

Columns = dict[str, np.ndarray]


class PointLayout:
    """The options that all readers of points share.

    Args:
        columns: The names of what a recording holds, in order. None takes the recording's own, or the reader's default.
        features: The columns that the model takes. `time` is 0 where the recording has none.
        intensity_max: The sensor gives intensity from 0 to this. With None, intensity stays as it is stored.
        model_intensity_max: Intensity is rescaled to run from 0 to this, by default 255.

    Raises:
        DataError: If `columns` repeats a name, or when points are read whose values cannot be what their column says.
    """

    def __init__(
        self,
        columns: Sequence[str] | None,
        features: Sequence[str],
        intensity_max: float | None,
        model_intensity_max: float | None,
    ) -> None:
        if columns and len(set(columns)) != len(columns):
            raise DataError(f"data.columns repeats a name: {list(columns)}.")
        self.columns = list(columns or ())
        self.features = list(features)
        self._is_range_stated = bool(intensity_max or model_intensity_max)
        self._model_max = model_intensity_max or USUAL_INTENSITY_MAX
        self._stored_max = intensity_max or self._model_max

    def renamed(self, fields: Columns, origin: object) -> Columns:
        """Name the fields of a recording by `columns`, in order, if config gives any."""
        if self.columns and len(self.columns) != len(fields):
            raise DataError(f"{origin} has the fields {list(fields)}, but data.columns names {len(self.columns)}.")
        return dict(zip(self.columns or fields, fields.values(), strict=True))

    def points(self, stored: Columns, origin: object) -> np.ndarray:
        """Rows of the features, without those that are not finite. `origin` names the source in errors."""
        count = len(next(iter(stored.values()), ()))
        found = {"time": np.zeros(count, np.float32)} | stored
        for name in self.features:
            if name not in found:
                raise DataError(
                    f"{origin}: the model takes '{name}', which it lacks; see data.columns. {choices(name, found)}"
                )
        finite = np.logical_and.reduce([np.isfinite(found[name]) for name in self.features])
        checked = {*self.features, "time", "intensity"} & found.keys()
        values = {name: found[name][finite].astype(np.float32) for name in checked}
        if finite.any():
            self._check_columns(values, origin)
            if "intensity" in self.features:
                self._check_range(float(values["intensity"].max()), "reflectivity" in found, origin)
                values["intensity"] *= np.float32(self._model_max / self._stored_max)
        return np.stack([values[name] for name in self.features], axis=1)

    def _check_columns(self, values: Columns, origin: object) -> None:
        """Often the only sign of a misread is a value that cannot be what its column says."""
        time = values["time"]
        intensity = values.get("intensity")
        if intensity is not None and intensity.min() < 0:
            raise DataError(
                f"{origin}: read as {self.columns or list(FEATURES)}, intensity goes down to {intensity.min():.3g}. "
                "The file probably has another number of columns; set data.columns."
            )
        if np.abs(time).max() > LONGEST_TIME_LAG:
            is_ring = (time == time.round()).all() and 0 <= time.min() <= time.max() < 256
            advice = "Name it otherwise"
            if is_ring:
                advice = "It looks like the laser's ring, as in a nuScenes key frame: name it `ring`"
            raise DataError(
                f"{origin}: the `time` column reaches {np.abs(time).max():.4g}, which is no time lag in seconds. "
                f"{advice} in data.columns."
            )

    def _check_range(self, peak: float, has_reflectivity: bool, origin: object) -> None:
        if peak > self._stored_max:
            advice = "Set data.intensity_max to the sensor's limit"
            if has_reflectivity:  # Ouster's `intensity` counts photons. Its `reflectivity` is other sensors' intensity
                swapped = ["reflectivity" if name == "intensity" else name for name in self.features]
                advice += f", or take its `reflectivity` field with data.features: [{', '.join(swapped)}]"
            raise DataError(f"{origin}: intensity reaches {peak:.4g}. {advice}.")
        if not self._is_range_stated and 0 < peak <= 1:
            raise DataError(
                f"{origin}: intensity stays within 0 to 1. Set data.intensity_max to 1, or to 255 if it is just dark. "
                "For a model that takes 0 to 1, set data.model_intensity_max to 1."
            )


def check_count(origin: object, points: int) -> None:
    if points > MOST_POINTS:
        raise DataError(f"{origin}: {points:,} points is more than the {MOST_POINTS:,} that a frame may have.")
