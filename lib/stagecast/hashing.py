"""Content hashes of values and files."""

import hashlib
import json
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagecast.atomic import read_json, write_json

# File times are coarse, so a file this fresh could change again without its times changing.
SETTLED_NANOSECONDS = 2 * 10**9
ABSENT = "absent"

_known: dict[str, list[Any]] = {}  # by path: size, two times and inode, and then the hash


def canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


def digest(value: Any) -> str:
    return text_hash(canonical_json(value))


def text_hash(text: str) -> str:
    """What `file_hash` gives once the text is written."""
    return hashlib.sha256(text.encode()).hexdigest()


def file_hash(path: Path) -> str:
    """SHA-256, remembered for as long as the file's size, times and inode stay the same."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT
    if not stat.S_ISREG(status.st_mode):
        return ABSENT
    identity = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    name = str(path.absolute())
    if name in _known:
        *known_identity, known_hash = _known[name]
        if known_identity == identity:
            return str(known_hash)
    is_settled = time.time_ns() - status.st_ctime_ns > SETTLED_NANOSECONDS
    content = _sha256(path)
    if is_settled:
        _known[name] = [*identity, content]
    return content


def _sha256(path: Path) -> str:
    """Python 3.10 has no `hashlib.file_digest`."""
    result = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 18):
            result.update(block)
    return result.hexdigest()


def recall_hashes(memo: Path) -> None:
    """Take up the hashes that `remember_hashes` wrote in another process."""
    with suppress(OSError, ValueError):  # without the memo, files are hashed again
        _known.update(read_json(memo))


def remember_hashes(memo: Path) -> None:
    with suppress(OSError):
        write_json(memo, {name: entry for name, entry in _known.items() if Path(name).exists()})
