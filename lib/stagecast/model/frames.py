"""What readers share: frames that are read when they are asked for."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Frame = dict[str, Any]


class Frames(Sequence[Frame]):
    """A reader may also have `label_names`, `scenes` (one name a frame) and `notes` (sentences for the report)."""

    @abstractmethod
    def frame(self, index: int) -> Frame:
        """`index` is neither negative nor too large."""

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return [self.frame(each) for each in chosen] if isinstance(chosen, range) else self.frame(chosen)

    def __iter__(self) -> Iterator[Frame]:
        # Sequence's own __iter__ would mistake an IndexError inside a reader for the end of the frames.
        return map(self.frame, range(len(self)))


class FrameFiles(Frames):
    """One file a frame."""

    files: list[Path]

    def __len__(self) -> int:
        return len(self.files)

    def origin(self, index: int) -> str:
        return str(self.files[index])


class View(Frames):
    """Wraps other frames, to change each as it is read. Attributes that it lacks are looked up on those frames."""

    def __init__(self, frames: Sequence[Any]) -> None:
        self.frames = frames

    def __len__(self) -> int:
        return len(self.frames)

    def __getattr__(self, name: str) -> Any:
        if name == "frames" or name.startswith("_"):  # copy and pickle ask before `frames` is set
            raise AttributeError(name)
        return getattr(self.frames, name)


def has_origins(frames: Any) -> bool:
    return isinstance(frames, Frames) and callable(getattr(frames, "origin", None))


def origin_of(frames: Any, index: int) -> str:
    """Where a frame comes from, for messages."""
    return frames.origin(index) if has_origins(frames) else f"frame {index}"


def notes_of(frames: Any) -> list[str]:
    return list(getattr(frames, "notes", ())) if isinstance(frames, Frames) else []
