"""Folders of point files, as samples."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stagecast.errors import DataError, choices

FEATURES = ("x", "y", "z", "intensity", "time")
MOST_POINTS = 50_000_000
LONGEST_TIME_LAG = 5.0  # seconds; ten sweeps span half of one


Columns = dict[str, np.ndarray]


class PointFiles(Sequence[dict[str, Any]]):
    """A file, or a folder's files in the order of their names.

    `columns` names what the files hold and `features` what the model takes. A single sweep has no
    `time` column, and gets zeros. Intensity is rescaled from 0..`intensity_max` to 0..255.
    """

    suffix: str

    def __init__(
        self,
        path: Path,
        columns: Sequence[str] | None = None,
        features: Sequence[str] = FEATURES,
        intensity_max: float | None = None,
    ) -> None:
        if columns and len(set(columns)) != len(columns):
            raise DataError(f"data.columns repeats a name: {list(columns)}.")
        self.columns, self.features, self.intensity_max = list(columns or ()), list(features), intensity_max
        listed = [each for each in sorted(path.glob("[!.]*")) if each.suffix.lower() == self.suffix]
        self.files = [path] if path.is_file() else listed
        if not self.files:
            raise DataError(
                f"data.path: {path} {f'has no {self.suffix} files' if path.exists() else 'does not exist'}."
            )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self.sample(self.files[index])

    @abstractmethod
    def read(self, file: Path) -> Columns: ...

    def sample(self, file: Path) -> dict[str, Any]:
        found = self.read(file)
        found.setdefault("time", np.zeros(len(next(iter(found.values())))))
        for name in self.features:
            if name not in found:
                raise DataError(
                    f"{file}: the model takes '{name}', which it lacks; see data.columns. {choices(name, found)}"
                )
        finite = np.isfinite([found[name] for name in self.features]).all(axis=0)
        checked = {*self.features, "time", "intensity"} & found.keys()
        values = {name: found[name][finite].astype(np.float32) for name in checked}
        if finite.any():
            self._check(file, values)
        if "intensity" in values:
            values["intensity"] = values["intensity"] * np.float32(255 / (self.intensity_max or 255))
        return {"points": torch.from_numpy(np.stack([values[name] for name in self.features], axis=1))}

    def _check(self, file: Path, values: dict[str, np.ndarray]) -> None:
        """Often the only sign of a misread is a value that cannot be what its column says."""
        time, intensity = values["time"], values.get("intensity")
        if intensity is not None and intensity.min() < 0:
            raise DataError(
                f"{file}: read as {self.columns or list(FEATURES)}, intensity goes down to {intensity.min():.3g}. "
                "The file probably "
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


def _check_count(file: Path, points: int) -> None:
    if points > MOST_POINTS:
        raise DataError(f"{file}: {points:,} points is more than the {MOST_POINTS:,} that a frame may have.")


class BinFrames(PointFiles):
    """Rows of little-endian float32."""

    suffix = ".bin"

    def read(self, file: Path) -> Columns:
        names = self.columns or list(FEATURES)
        size, row_bytes = file.stat().st_size, 4 * len(names)
        if size % row_bytes:
            raise DataError(
                f"{file}: {size:,} bytes is not a whole number of rows of {names}. The file is cut short, or "
                "data.columns is wrong."
            )
        _check_count(file, size // row_bytes)
        return dict(zip(names, np.fromfile(file, "<f4").reshape(-1, len(names)).T, strict=True))


class NpyFrames(PointFiles):
    suffix = ".npy"

    def read(self, file: Path) -> Columns:
        names = self.columns or list(FEATURES)
        try:
            rows = np.load(file, mmap_mode="r")
            if isinstance(rows, np.lib.npyio.NpzFile):
                rows = rows["points" if len(rows.files) != 1 else rows.files[0]]
        except Exception as error:  # NumPy, zipfile and zlib each fail in their own way
            raise DataError(f"{file} is damaged, or holds no array of points: {error}") from error
        if rows.ndim != 2 or rows.shape[1] != len(names) or rows.dtype.kind not in "fiu":
            raise DataError(
                f"{file} holds {rows.dtype} {list(rows.shape)}; expected rows of {names}. Set data.columns."
            )
        _check_count(file, len(rows))
        return dict(zip(names, rows.T, strict=True))


class NpzFrames(NpyFrames):
    suffix = ".npz"


class PcdFrames(PointFiles):
    suffix = ".pcd"

    def read(self, file: Path) -> Columns:
        from pypcd4 import PointCloud

        try:
            cloud = PointCloud.from_path(file)
        except Exception as error:  # it has no exception of its own
            raise DataError(f"{file} is not a valid PCD file: {' '.join(str(error).split())[:200]}") from error
        rows, fields = np.atleast_1d(cloud.pc_data), cloud.pc_data.dtype.names or ()
        if len(rows) != cloud.metadata.points:
            raise DataError(f"{file}: its header says {cloud.metadata.points:,} points, but it has {len(rows):,}.")
        if self.columns and len(self.columns) != len(fields):
            raise DataError(f"{file} has the fields {list(fields)}, but data.columns names {len(self.columns)}.")
        _check_count(file, len(rows))
        return {name: rows[field] for name, field in zip(self.columns or fields, fields, strict=True)}
