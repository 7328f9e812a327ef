"""Taking compiled kernels out of Triton's cache, and putting them into another machine's.

Triton keys a kernel by its source, its arguments' types, the card and Triton's own build. So a kernel that does not
fit is never found, and Triton compiles its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

# A kernel's binary and its description, and the C modules that launch it. The rest are the compiler's drafts.
NEEDED = (".cubin", ".json", ".so")
_GROUP_PREFIX = "__grp__"  # such a file lists the others by absolute paths


@contextmanager
def collecting_kernels() -> Iterator[dict[str, bytes]]:
    """Yields a dict that is filled on exit with the kernels first used in the block, as {`<key>/<file>`: content}."""
    files: dict[str, bytes] = {}
    if not find_spec("triton"):
        yield files
        return
    from triton import knobs
    from triton.runtime.cache import FileCacheManager

    folders = set()

    class Noting(FileCacheManager):
        def __init__(self, key: str, **options: bool) -> None:
            super().__init__(key, **options)
            folders.add(Path(self.cache_dir))

    with knobs.cache.scope():
        knobs.cache.manager_class = Noting
        yield files
    for folder in sorted(folders):
        for path in sorted(folder.iterdir()):
            if path.suffix in NEEDED and not path.name.startswith(_GROUP_PREFIX):
                files[f"{folder.name}/{path.name}"] = path.read_bytes()


def install_kernels(files: Mapping[str, bytes]) -> None:
    """Put what `collecting_kernels` gave into Triton's cache. Files that the cache already has are not replaced."""
    if not files or not find_spec("triton"):
        return
    from triton.runtime.cache import FileCacheManager

    by_key: dict[str, dict[str, bytes]] = defaultdict(dict)
    for name, content in files.items():
        by_key[Path(name).parent.name][Path(name).name] = content
    for key, contents in by_key.items():
        cache = FileCacheManager(key)
        paths = {name: cache.get_file(name) or cache.put(content, name) for name, content in contents.items()}
        for name in paths:
            if name.endswith(".json") and not cache.get_group(name):
                cache.put_group(name, paths)
