"""Which files in a folder stagecast wrote. It replaces and removes no other."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from stagecast.atomic import link_file, replacing
from stagecast.errors import ArtifactError
from stagecast.hashing import file_hash

LEDGER = ".stagecast-files"
# Nobody edits these, so one that was altered is damaged, and is made again. A page or a table may hold someone's work.
ARTIFACT_SUFFIXES = (".onnx", ".data", ".engine", ".safetensors", ".zip")
ARTIFACT_NAMES = ("manifest.json", "report.json", "evaluation.json", "benchmark.json", "bundle.json", "SHA256SUMS")


class Ledger:
    """Writes files into a folder that may also hold a user's, and lists their hashes in `.stagecast-files` there.

    Args:
        root: The folder. Every path that is written must lie below it.
        also_written: Paths and hashes of files that are known from elsewhere to be stagecast's.

    Raises:
        ArtifactError: From each method that writes, if a file that is not stagecast's is in the way.
    """

    def __init__(self, root: Path, also_written: Mapping[str, str] | None = None) -> None:
        self._root = root
        self._listed: dict[Path, set[str]] = defaultdict(set)
        self._elsewhere = {Path(name): content for name, content in (also_written or {}).items()}
        self.written: list[Path] = []
        if (root / LEDGER).is_file():
            for line in (root / LEDGER).read_text(encoding="utf-8", errors="surrogateescape").splitlines():
                content, _, name = line.partition("  ")
                self._listed[root / name].add(content)

    def knows(self, path: Path) -> bool:
        return path in self._listed or path in self._elsewhere

    def may_replace(self, path: Path) -> bool:
        if not path.exists() or self._is_as_written(path):
            return True
        return self.knows(path) and (path.suffix in ARTIFACT_SUFFIXES or path.name in ARTIFACT_NAMES)

    def require(self, path: Path, content: str | None = None) -> None:
        """Stop unless `path` may be replaced, or has this content already."""
        if not self.may_replace(path) and file_hash(path) != content:
            raise ArtifactError(
                f"{path} is in the way: stagecast did not write it, or it was edited since. Move it and try again."
            )

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """Yields a temporary path to fill, which then takes the place of `path`."""
        with replacing(path) as partial:
            yield partial
            self.claim(path, file_hash(partial))

    def write_text(self, path: Path, text: str) -> None:
        with self.replacing(path) as partial:
            partial.write_text(text, encoding="utf-8")

    def link(self, source: Path, path: Path) -> None:
        self.claim(path, file_hash(source))
        link_file(source, path)

    def keep(self, path: Path) -> bool:
        """Whether the file is there as it was written. It then counts as written in this run too."""
        is_whole = self._is_as_written(path)
        if is_whole:
            self.written.append(path)
        return is_whole

    def claim(self, path: Path, content: str) -> None:
        """List a file with this hash. Call it before writing the file, so that an interruption leaves none unlisted."""
        self.require(path, content)
        self.written.append(path)
        if content not in self._listed[path]:
            self._listed[path].add(content)
            self._root.mkdir(parents=True, exist_ok=True)
            with (self._root / LEDGER).open("a", encoding="utf-8", errors="surrogateescape") as lines:
                lines.write(f"{content}  {path.relative_to(self._root)}\n")

    def remove_leftovers(self, candidates: Collection[Path]) -> None:
        """Remove the candidates that are as an earlier run wrote them, and that this run has not written."""
        for path in set(candidates) - set(self.written):
            if self._is_as_written(path):
                path.unlink()

    def _is_as_written(self, path: Path) -> bool:
        return file_hash(path) in {*self._listed.get(path, ()), self._elsewhere.get(path)}
