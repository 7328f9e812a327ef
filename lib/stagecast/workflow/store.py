"""Results kept under a key of all that they depend on. Projects can share a store."""

import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stagecast.atomic import copy_file, link_file, partial_name, read_json, write_json
from stagecast.hashing import digest, file_hash

INDEX = ".index"
ABANDONED_SECONDS = 24 * 3600
_ENTRY = re.compile(r"[0-9a-f]{64}")
_PARTIAL = re.compile(r"\.[0-9a-f]{64}\.[0-9a-f]{12}\.partial")  # the draft of an entry


class Store:
    """Entries appear by one rename and never change, so no lock is needed."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, step: str, key: Any) -> list[Path] | None:
        """An entry's files. A damaged entry is dropped, and counts as absent."""
        entry = self._entry(step, key)
        if not entry.exists():
            return None
        with suppress(FileNotFoundError, ValueError):  # pruned meanwhile, or cut short
            index = read_json(entry / INDEX)
            if all(file_hash(entry / name) == known for name, known in index.items()):
                with suppress(PermissionError):  # another user's entry
                    entry.touch()  # `prune` goes by this date
                return [entry / name for name in index]
        self.drop(step, key)
        return None

    def drop(self, step: str, key: Any) -> None:
        shutil.rmtree(self._entry(step, key), ignore_errors=True)

    @contextmanager
    def draft(self, step: str, key: Any) -> Iterator[Path]:
        """An empty folder, which is gone afterwards unless it was kept."""
        folder = partial_name(self._entry(step, key))
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def keep(self, draft: Path, step: str, key: Any) -> None:
        write_json(draft / INDEX, {path.name: file_hash(path) for path in sorted(draft.iterdir())})
        with suppress(OSError):  # another workflow stored the same key first
            draft.rename(self._entry(step, key))

    def hand_out(self, file: Path, destination: Path) -> Path:
        """A link saves a copy of the weights. A shared store copies, so that no damage passes between projects."""
        is_private = self.root.resolve().is_relative_to(Path.cwd())
        path = destination / file.name
        if is_private:
            link_file(file, path)
        else:
            copy_file(file, path)
        return path

    def restore(self, step: str, key: Any, destination: Path) -> list[Path] | None:
        """Hand out an entry's files. None if there is no such entry."""
        files = self.find(step, key)
        return None if files is None else [self.hand_out(file, destination) for file in files]

    def produce(self, step: str, key: Any, destination: Path, write: Callable[[Path], bool]) -> list[Path]:
        """Have `write` fill a folder, and hand its files out. The folder is kept if `write` returns true."""
        with self.draft(step, key) as folder:
            is_reusable = write(folder)
            files = [self.hand_out(file, destination) for file in sorted(folder.iterdir())]
            if is_reusable:
                self.keep(folder, step, key)
        return files

    def prune(self, unused_seconds: float) -> tuple[int, int]:
        """Remove entries that were not used for so long. Returns their number and their bytes."""
        count = size = 0
        for entry in self.root.glob("*/*"):
            files = _own_files(entry)
            limit = ABANDONED_SECONDS if _PARTIAL.fullmatch(entry.name) else unused_seconds
            if files is not None and time.time() - entry.stat().st_mtime >= limit:
                count += 1
                size += sum(path.stat().st_size for path in files)
                for path in files:
                    path.unlink()
                with suppress(OSError):  # it holds something else as well
                    entry.rmdir()
        return count, size

    def _entry(self, step: str, key: Any) -> Path:
        return self.root / step / digest(key)


def _own_files(entry: Path) -> list[Path] | None:
    """None if the folder is no entry. The store's path comes from config, so it may hold anything."""
    if entry.is_symlink() or not entry.is_dir():
        return None
    files = [path for path in entry.iterdir() if path.is_file()]
    if _PARTIAL.fullmatch(entry.name):
        return files
    with suppress(OSError, ValueError, TypeError):
        if _ENTRY.fullmatch(entry.name):
            listed = {*read_json(entry / INDEX), INDEX}
            return [path for path in files if path.name in listed]
    return None
