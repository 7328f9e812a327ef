"""The content-keyed store. It lies outside the rule outputs, which Snakemake deletes before each job."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagecast.atomic import PARTIAL_SUFFIX, copy_file, partial_name, read_json, write_json
from stagecast.hashing import digest, file_hash

INDEX = ".index"
ABANDONED_SECONDS = 24 * 3600


class Store:
    """Entries appear by one rename and never change, so workflows can share a store without locks."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def restore(self, step: str, key: Any, destination: Path) -> list[Path] | None:
        """Copy an entry's files into `destination`. A damaged entry is dropped, and counts as absent."""
        entry = self._entry(step, key)
        if not entry.exists():
            return None
        with suppress(FileNotFoundError, ValueError):  # pruned meanwhile, or cut short
            index = read_json(entry / INDEX)
            if all(file_hash(entry / name) == known for name, known in index.items()):
                with suppress(PermissionError):
                    entry.touch()
                return _copy_out(entry, destination)
        shutil.rmtree(entry, ignore_errors=True)
        return None

    def produce(self, step: str, key: Any, destination: Path, write: Callable[[Path], bool]) -> list[Path]:
        """Have `write` fill a folder and copy it out. The folder is kept if `write` returns true."""
        entry = self._entry(step, key)
        partial = partial_name(entry)
        partial.mkdir(parents=True)
        try:
            is_reusable = write(partial)
            files = _copy_out(partial, destination)
            if is_reusable:
                write_json(partial / INDEX, {path.name: file_hash(path) for path in partial.iterdir()})
                with suppress(OSError):  # another workflow stored the same key first
                    partial.rename(entry)
            return files
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, unused_seconds: float) -> tuple[int, int]:
        """Remove entries that were not used for so long. Returns their number and their bytes."""
        count = size = 0
        for entry in self.root.glob("*/*"):
            is_partial = entry.name.endswith(PARTIAL_SUFFIX)
            # The store's path comes from config, so only what is recognizably ours is removed.
            if not (is_partial or (entry / INDEX).exists()):
                continue
            if time.time() - entry.stat().st_mtime >= (ABANDONED_SECONDS if is_partial else unused_seconds):
                count, size = count + 1, size + sum(path.stat().st_size for path in entry.glob("*"))
                shutil.rmtree(entry, ignore_errors=True)
        return count, size

    def _entry(self, step: str, key: Any) -> Path:
        return self.root / step / digest(key)


def _copy_out(entry: Path, destination: Path) -> list[Path]:
    # Copies, not links: damage to a result must not reach the store.
    names = sorted(
        (path.name for path in entry.iterdir() if path.name != INDEX), key=lambda name: name.endswith(".json")
    )
    for name in names:
        copy_file(entry / name, destination / name)
    return [destination / name for name in names]
