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
    """`columns` names what a recording holds and `features` what the model takes. A single sweep has no `time`.

    Intensity is rescaled from 0..`intensity_max` to 0..`model_intensity_max`. Without the first it stays as stored.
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
        self.columns, self.features = list(columns or ()), list(features)
        self._is_range_stated = bool(intensity_max or model_intensity_max)
        self._model_max = model_intensity_max or USUAL_INTENSITY_MAX
        self._stored_max = intensity_max or self._model_max

    def renamed(self, fields: Columns, origin: object) -> Columns:
        """For recordings that name their fields themselves."""
        if self.columns and len(self.columns) != len(fields):
            raise DataError(f"{origin} has the fields {list(fields)}, but data.columns names {len(self.columns)}.")
        return dict(zip(self.columns or fields, fields.values(), strict=True))

    def points(self, stored: Columns, origin: object) -> np.ndarray:
        """Rows of the features, without those that are not finite."""
        found = {"time": np.zeros(len(next(iter(stored.values()), ())), np.float32)} | stored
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
        if finite.any() and "intensity" in self.features:
            self._check_range(values["intensity"].max(), "reflectivity" in found, origin)
            values["intensity"] *= np.float32(self._model_max / self._stored_max)
        return np.stack([values[name] for name in self.features], axis=1)

    def _check_columns(self, values: Columns, origin: object) -> None:
        """Often the only sign of a misread is a value that cannot be what its column says."""
        time, intensity = values["time"], values.get("intensity")
        if intensity is not None and intensity.min() < 0:
            raise DataError(
                f"{origin}: read as {self.columns or list(FEATURES)}, intensity goes down to {intensity.min():.3g}. "
                "The file probably has another number of columns; set data.columns."
            )
        if np.abs(time).max() > LONGEST_TIME_LAG:
            is_ring = (time == time.round()).all() and 0 <= time.min() <= time.max() < 256
            cause = (
                "It looks like the laser's ring, as in a nuScenes key frame: name it `ring`"
                if is_ring
                else "Name it otherwise"
            )
            raise DataError(
                f"{origin}: the `time` column reaches {np.abs(time).max():.4g}, which is no time lag in seconds. "
                f"{cause} in data.columns."
            )

    def _check_range(self, peak: float, has_reflectivity: bool, origin: object) -> None:
        if peak > self._stored_max:
            advice = "Set data.intensity_max to the sensor's limit"
            if has_reflectivity:  # Ouster's intensity counts photons, and its reflectivity is what others call so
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
