"""A folder of JPEG and PNG files, with labels from class folders or from COCO's JSON."""

import os
from collections.abc import Iterator
from pathlib import Path

from stagecast.errors import DataError
from stagecast.model.coco import CocoLabels
from stagecast.model.frames import Frame, FrameFiles
from stagecast.model.images import open_image
from stagecast.model.labels import LABELS

SUFFIXES = (".jpg", ".jpeg", ".png")


class ImageFrames(FrameFiles):
    """The files at any depth, in the order of their paths, or those that `annotations` lists.

    Where all lie in subfolders, each subfolder is a class, unless `class_folders` is false.
    """

    def __init__(self, path: Path, annotations: Path | None = None, class_folders: bool = True) -> None:
        if not path.exists():
            raise DataError(f"data.path: {path} does not exist.")
        self._coco = CocoLabels(annotations) if annotations else None
        self._classes: list[int] = []
        if self._coco:
            self.files = [path / name for name in self._coco.file_names]
            self.label_names = self._coco.label_names
            return
        self.files = [path] if path.is_file() else sorted(images_below(path))
        if not self.files:
            raise DataError(f"data.path: {path} has no {', '.join(SUFFIXES)} files.")
        if class_folders and path.is_dir() and all(file.parent != path for file in self.files):
            # An empty folder is a class too, so that the others keep their numbers.
            self.label_names = sorted(each.name for each in path.iterdir() if each.is_dir() and _is_shown(each.name))
            numbers = {name: number for number, name in enumerate(self.label_names)}
            self._classes = [numbers[file.relative_to(path).parts[0]] for file in self.files]

    def frame(self, index: int) -> Frame:
        file = self.files[index]
        frame: Frame = {"image": open_image(file, file, upright=True)}
        if self._coco:
            frame[LABELS] = self._coco.boxes(index, frame["image"].size)
        elif self._classes:
            frame[LABELS] = self._classes[index]
        return frame


def images_below(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        folders[:] = filter(_is_shown, folders)
        for name in names:
            if _is_shown(name) and name.lower().endswith(SUFFIXES):
                yield Path(parent, name)


def _is_shown(name: str) -> bool:
    """Not hidden, nor what macOS, Synology and Python leave in folders."""
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "__pycache__")


def _refuse(error: OSError) -> None:
    raise DataError(f"{error.filename} cannot be listed: {error.strerror}.")
