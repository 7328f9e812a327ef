"""Folders of point files, as samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stagecast.errors import DataError, choices

FEATURES = ("x", "y", "z", "intensity", "time")
MOST_POINTS = 50_000_000
LONGEST_TIME_LAG = 5.0  # seconds; ten sweeps span half of one


class BinFrames(Sequence[dict[str, Any]]):
    """Files of little-endian float32 rows, in the order of their names.

    `columns` names what the files hold and `features` what the model takes. A single sweep has no
    `time` column, and gets zeros. Intensity is rescaled from 0..`intensity_max` to 0..255.
    """

    def __init__(
        self,
        path: Path,
        columns: Sequence[str] = FEATURES,
        features: Sequence[str] = FEATURES,
        intensity_max: float | None = None,
    ) -> None:
        if len(set(columns)) != len(columns):
            raise DataError(f"data.columns repeats a name: {list(columns)}.")
        for name in features:
            if name not in (*columns, "time"):
                raise DataError(f"the model takes '{name}', which data.columns lacks. {choices(name, columns)}")
        self.columns, self.features, self.intensity_max = list(columns), list(features), intensity_max
        self.files = [path] if path.is_file() else sorted(path.glob("[!.]*.[bB][iI][nN]"))
        if not self.files:
            raise DataError(f"data.path: {path} {'has no .bin files' if path.exists() else 'does not exist'}.")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self.sample(self.files[index])

    def sample(self, file: Path) -> dict[str, Any]:
        size, row_bytes = file.stat().st_size, 4 * len(self.columns)
        if size % row_bytes:
            raise DataError(
                f"{file}: {size:,} bytes is not a whole number of rows of {self.columns}. The file is cut "
                "short, or data.columns is wrong."
            )
        if size // row_bytes > MOST_POINTS:
            raise DataError(
                f"{file}: {size // row_bytes:,} points is more than the {MOST_POINTS:,} that a frame may have."
            )
        rows = np.fromfile(file, "<f4").reshape(-1, len(self.columns))
        rows = rows[
            np.isfinite(rows[:, [self.columns.index(name) for name in self.features if name in self.columns]]).all(
                axis=1
            )
        ]
        values = {"time": np.zeros(len(rows), np.float32), **dict(zip(self.columns, rows.T, strict=True))}
        if len(rows):
            self._check(file, values)
        if "intensity" in values:
            values["intensity"] = values["intensity"] * np.float32(255 / (self.intensity_max or 255))
        return {"points": torch.from_numpy(np.stack([values[name] for name in self.features], axis=1))}

    def _check(self, file: Path, values: dict[str, np.ndarray]) -> None:
        """The format has no header, so values that cannot be what their column says are the only sign."""
        time, intensity = values["time"], values.get("intensity")
        if intensity is not None and intensity.min() < 0:
            raise DataError(
                f"{file}: read as {self.columns}, intensity goes down to {intensity.min():.3g}. The file probably "
                "has another number of columns; set data.columns."
            )
        if np.abs(time).max() > LONGEST_TIME_LAG:
            is_ring = (time == time.round()).all() and 0 <= time.min() <= time.max() < 256
            cause = (
                "It looks like the laser's ring, as in a nuScenes key frame: name it `ring`"
                if is_ring
                else "Name it otherwise"
            )
            raise DataError(
                f"{file}: the `time` column reaches {np.abs(time).max():.4g}, which is no time lag in seconds. "
                f"{cause} in data.columns."
            )
        if intensity is None or "intensity" not in self.features:
            return
        if intensity.max() > (self.intensity_max or 255):
            raise DataError(
                f"{file}: intensity reaches {intensity.max():.4g}. Set data.intensity_max to the sensor's limit."
            )
        if self.intensity_max is None and 0 < intensity.max() <= 1:
            raise DataError(
                f"{file}: intensity stays within 0 to 1. Set data.intensity_max to 1, or to 255 if it is just dark."
            )
