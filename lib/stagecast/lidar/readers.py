"""Folders of point files, as samples."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from stagecast.errors import DataError, describe
from stagecast.lidar.columns import FEATURES, Columns, PointLayout, check_count
from stagecast.model.frames import Frame, FrameFiles


class PointFiles(FrameFiles):
    """Frames of `points`, one for each file.

    Args:
        path: A file, or a folder whose files are taken in the order of their names.
        columns, features, intensity_max, model_intensity_max: See `PointLayout`.

    Raises:
        DataError: If there is no such file, or when one is read that is damaged or does not fit `columns`.
    """

    suffix: str

    def __init__(
        self,
        path: Path,
        columns: Sequence[str] | None = None,
        features: Sequence[str] = FEATURES,
        intensity_max: float | None = None,
        model_intensity_max: float | None = None,
    ) -> None:
        self.layout = PointLayout(columns, features, intensity_max, model_intensity_max)
        listed = [each for each in sorted(path.glob("[!.]*")) if each.suffix.lower() == self.suffix]
        self.files = [path] if path.is_file() else listed
        if not self.files:
            problem = f"has no {self.suffix} files" if path.exists() else "does not exist"
            raise DataError(f"data.path: {path} {problem}.")

    @abstractmethod
    def read(self, file: Path) -> Columns: ...

    def frame(self, index: int) -> Frame:
        file = self.files[index]
        return {"points": torch.from_numpy(self.layout.points(self.read(file), file))}


class BinFrames(PointFiles):
    """`format: bin`: rows of little-endian float32. `PointFiles` has the arguments."""

    suffix = ".bin"

    def read(self, file: Path) -> Columns:
        names = self.layout.columns or list(FEATURES)
        size = file.stat().st_size
        row_bytes = 4 * len(names)
        if size % row_bytes:
            raise DataError(
                f"{file}: {size:,} bytes is not a whole number of rows of {names}. The file is cut short, or "
                "data.columns is wrong."
            )
        check_count(file, size // row_bytes)
        return dict(zip(names, np.fromfile(file, "<f4").reshape(-1, len(names)).T, strict=True))


class NpyFrames(PointFiles):
    """`format: npy`: an [N, columns] array. `PointFiles` has the arguments."""

    suffix = ".npy"

    def read(self, file: Path) -> Columns:
        names = self.layout.columns or list(FEATURES)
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
        check_count(file, len(rows))
        return dict(zip(names, rows.T, strict=True))


class NpzFrames(NpyFrames):
    """`format: npz`: the file's only array, or the one named `points`. `PointFiles` has the arguments."""

    suffix = ".npz"


class PcdFrames(PointFiles):
    """`format: pcd`, in any of its three encodings. `PointFiles` has the arguments."""

    suffix = ".pcd"

    def read(self, file: Path) -> Columns:
        from stagecast.lidar.pcd import is_padding, read_pcd

        fields = read_pcd(file)
        if len(self.layout.columns) != len(fields):  # `columns` may count the padding, or not
            fields = {name: values for name, values in fields.items() if not is_padding(name)}
        return self.layout.renamed(fields, file)


class PlyFrames(PointFiles):
    """`format: ply`: the properties of the vertices. `PointFiles` has the arguments."""

    suffix = ".ply"

    def read(self, file: Path) -> Columns:
        from trimesh.exchange.ply import load_ply

        try:
            with file.open("rb") as stream:
                loaded = load_ply(stream, fix_texture=False, skip_materials=True)
            vertex = loaded["metadata"]["_ply_raw"]["vertex"]  # the only place where trimesh keeps every property
            count = vertex["length"]
            found = {name: np.ravel(vertex["data"][name] if count else []) for name in vertex["properties"]}
        except Exception as error:  # it has no exception of its own
            raise DataError(f"{file} is cut short, or is not a valid PLY file: {describe(error)}") from error
        if any(len(values) != count or values.dtype.kind not in "fiu" for values in found.values()):
            raise DataError(f"{file} is cut short: it has not the {count:,} whole points that its header says.")
        check_count(file, count)
        # CloudCompare writes `scalar_Intensity`.
        fields = {name.removeprefix("scalar_").lower(): values for name, values in found.items()}
        return self.layout.renamed(fields, file)
