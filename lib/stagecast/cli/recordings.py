"""The frames in the paths that `predict` is given, read as the model's own data is."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagecast.errors import DataError, choices
from stagecast.lidar import nuscenes
from stagecast.model import image_folder
from stagecast.model.config import Source
from stagecast.model.extensions import IMAGES
from stagecast.model.frames import Frame, FrameFiles
from stagecast.model.project import parse
from stagecast.model.samples import load_sample, open_files, open_source
from stagecast.model.transforms import Transformed, build_transform
from stagecast.workflow.paths import PROJECT

SAMPLE = "safetensors"  # a sample as the workflow records it
BAG = "rosbag"
OWN = "the model's loader"  # config's `data.target`, called with another path
FORMATS = {f".{kind}": kind for kind in ("bin", "pcd", "ply", "npy", "npz", SAMPLE)}
FORMATS |= dict.fromkeys((".bag", ".mcap", ".db3"), BAG) | dict.fromkeys(image_folder.SUFFIXES, IMAGES)
# A folder in which one of these patterns matches has that format.
FOLDERS = {"*/sample_data.json": "nuscenes", "velodyne": "kitti", "training/velodyne": "kitti"}
FOLDERS |= {"*.db3.zstd": BAG, "*.mcap.zstd": BAG}
# These reader options describe the model, and so hold for files of any format.
MODEL_OPTIONS = ("features", "model_intensity_max")


@dataclass(frozen=True)
class Recording:
    path: Path
    kind: str
    frames: Sequence[Any]

    @property
    def name(self) -> str:
        return self.path.resolve().name if self.path.is_dir() else self.path.stem

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def names(self) -> list[str]:
        """For each frame, the path of its predictions below the output folder, without a suffix."""
        files = getattr(self.frames, "files", []) if self.kind != OWN else []
        if self.path.is_file() and self.kind != BAG and len(self.frames) == 1:
            return [self.name]
        if self.kind == IMAGES:
            return [str(file.relative_to(self.path).with_suffix("")) for file in files]
        stems = [file.stem for file in files] or [f"{index:06}" for index in range(len(self.frames))]
        return [f"{self.name}/{stem}" for stem in stems]


class _SampleFile(FrameFiles):
    def __init__(self, path: Path) -> None:
        self.files = [path]

    def frame(self, index: int) -> Frame:
        return load_sample(self.files[index])


def open_recordings(paths: Sequence[Path], source: Source, given: Mapping[str, Any]) -> list[Recording]:
    """`source` is the model's own, and `given` holds reader options that take precedence over it."""
    found: dict[Path, str] = {}
    for path in paths:
        found.update(_find(path, source))
    needs_transform = any(kind not in (SAMPLE, OWN) for kind in found.values())
    transform = build_transform(source.transform, PROJECT) if source.transform and needs_transform else None
    recordings = [Recording(path, kind, _open(path, kind, source, given, transform)) for path, kind in found.items()]
    names = Counter(name for recording in recordings for name in recording.names())
    if twins := [name for name, count in names.items() if count > 1]:
        raise DataError(f"two frames are named '{twins[0]}', so their predictions would be too. Give them in two runs.")
    return recordings


def _find(path: Path, source: Source) -> list[tuple[Path, str]]:
    """Each recording in `path`, with its format."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if source.target and "path" in source.args and path.suffix != f".{SAMPLE}":
        return [(path, OWN)]
    if kind := _folder_format(path):
        return [(path, kind)]
    listed = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    files = [(file, FORMATS[file.suffix.lower()]) for file in listed if file.suffix.lower() in FORMATS]
    others = [(file, kind) for file, kind in files if kind != IMAGES]
    # Beside other frames, images are taken for previews, unless images are what the model reads.
    wants_images = source.format == IMAGES or not others
    if path.is_dir() and wants_images and any(image_folder.images_below(path)):
        return [(path, IMAGES)]
    if not files:
        raise DataError(f"{path} is no frame, and holds none. {choices(path.suffix, FORMATS)}")
    if path.is_dir() and all(kind == BAG for _, kind in others):
        return [(path, BAG)]
    return others or files


def _folder_format(path: Path) -> str | None:
    return next((kind for pattern, kind in FOLDERS.items() if any(path.glob(pattern))), None)


def _open(
    path: Path, kind: str, source: Source, given: Mapping[str, Any], transform: Callable[..., Any] | None
) -> Sequence[Any]:
    if kind == SAMPLE:
        return _SampleFile(path)
    if kind == OWN:
        return open_source(source.model_copy(update={"args": {**source.args, **given, "path": str(path)}}), PROJECT)
    if kind == IMAGES and source.format not in (IMAGES, BAG):
        raise DataError(
            f"{path}: the model's data is not read as images, so nothing says how to prepare one. Deploy it with "
            "`format: images` and a `transform`, or give its loader a `path` under data.args."
        )
    options = {**_options(kind, source), **given}
    keys = {key: value for key, value in options.items() if key in Source.model_fields}
    args = {key: value for key, value in options.items() if key not in keys}
    files = parse(Source, {"format": kind, "path": str(path), **keys, "args": args}, "predict")
    return Transformed(open_files(files, PROJECT), transform)


def _options(kind: str, source: Source) -> dict[str, Any]:
    """The reader options for files of this kind. Files in the format of the model's own data get all of its options."""
    own = source.reader_options() | source.args if source.format else {}
    if kind == source.format:
        return own
    if kind == IMAGES:
        return {}
    if (source.format, kind) == ("kitti", "bin"):
        return {"columns": ["x", "y", "z", "intensity"], "intensity_max": 1} | own
    options = {key: own[key] for key in MODEL_OPTIONS if key in own}
    # These two readers both join sweeps, but with other defaults. The model needs those of the reader that it had.
    if (source.format, kind) == ("nuscenes", BAG):
        options["sweeps"] = own.get("sweeps", nuscenes.SWEEPS)
        options["own_vehicle"] = own.get("own_vehicle", nuscenes.OWN_VEHICLE)
    elif (source.format, kind) == (BAG, "nuscenes"):
        options["sweeps"] = own.get("sweeps", 1)
        options["own_vehicle"] = own.get("own_vehicle", 0)
    if kind == BAG:
        options["sensor"] = "camera" if source.format == IMAGES else "lidar"
    return options
