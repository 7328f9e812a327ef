"""A bag's files, and when each message was recorded. `rosbags` reads a span of time, but lists no times."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Connection
from rosbags.rosbag2.storage_mcap import McapReader

from stagecast.errors import DataError, describe

Reader = rosbag1.Reader | rosbag2.Reader
REPAIRS = {".bag": "rosbag reindex", ".mcap": "mcap recover", ".db3": "sqlite3 FILE .recover"}
_INDEX_RECORD_START = 11  # in MCAP: an opcode, a length and a channel come before the size of the entries


def bag_parts(path: Path) -> list[Path]:
    """A file, a ROS 2 folder, or the files of a recording that was split."""
    if not path.exists():
        raise DataError(f"data.path: {path} does not exist.")
    if (path / "metadata.yaml").is_file():
        return [path]
    listed = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    parts = [each for each in listed if each.suffix in REPAIRS]
    if not parts:
        raise DataError(f"data.path: {path} is no bag. Name a {', '.join(REPAIRS)} file, or the folder that holds it.")
    return parts


def open_part(path: Path) -> Reader:
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    for file in files:
        if file.suffix == ".db3":
            _check_database(file)
    try:
        with reading(path):
            reader = rosbag1.Reader(path) if path.suffix == ".bag" and path.is_file() else rosbag2.Reader(path)
            reader.open()
    except DataError:
        if path.is_dir():  # a folder's error does not say which file it is about, so each is tried alone
            for file in files:
                if file.suffix in REPAIRS:
                    open_part(file).close()
        raise
    return reader


@contextmanager
def reading(origin: Path | str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # rosbags, SQLite and each decompressor fail in their own way
        repair = REPAIRS.get(Path(origin).suffix)
        advice = f"Copy it again, or repair it with `{repair}`." if repair else "Copy it again."
        cause = " ".join(describe(error).split()).rstrip(".")
        raise DataError(f"{origin} is cut short, damaged or no ROS bag ({cause}). {advice}") from error


def _check_database(file: Path) -> None:
    """Refuse what rosbags would misread. It opens the file by an unescaped URI, and ignores its write-ahead log."""
    if marks := set("?#%") & set(str(file)):
        raise DataError(f"{file}: SQLite cannot be given a path with '{marks.pop()}' in it. Rename it.")
    with file.open("rb") as stream:
        header = stream.read(100)
    page_size, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
    size = pages * (65_536 if page_size == 1 else page_size)  # SQLite writes 1 for the size that two bytes cannot hold
    if header.startswith(b"SQLite") and file.stat().st_size < size:  # SQLite takes a page's missing end for zeros
        raise DataError(f"{file} is cut short: it has {file.stat().st_size:,} of {size:,} bytes. Copy it again.")
    log = file.with_name(f"{file.name}-wal")
    if log.is_file() and log.stat().st_size:
        raise DataError(
            f"{file} is cut short: its last messages are still in {log.name}. "
            "Once the recorder has stopped, run: sqlite3 FILE 'PRAGMA wal_checkpoint'"
        )


def log_times(reader: Reader, topic: str) -> np.ndarray:
    """In nanoseconds, sorted."""
    times: list[int] = []
    if isinstance(reader, rosbag1.Reader):
        for connection in _on(topic, reader.connections):
            times += [entry.time for entry in reader.indexes[connection.id]]
    else:
        storages = getattr(reader.storage, "storages", [reader.storage])  # a folder has one for each file
        for storage in storages:
            times += _storage_times(storage, _on(topic, storage.connections))
    return np.sort(np.array(times, np.int64))


def _on(topic: str, connections: Sequence[Connection]) -> list[Connection]:
    return [each for each in connections if each.topic == topic]


def _storage_times(storage: Any, connections: Sequence[Connection]) -> Iterator[int]:
    for connection in connections:
        if not isinstance(storage, McapReader):
            query = "SELECT timestamp FROM messages WHERE topic_id = ?"
            yield from (time for (time,) in storage.dbconn.execute(query, [connection.id]))
        elif storage.chunks:
            yield from _indexed_times(storage, connection.id)
        else:
            yield from (time for _, time, _ in storage.messages([connection]))


def _indexed_times(storage: McapReader, channel: int) -> Iterator[int]:
    """After each chunk, MCAP has the time and the offset of each message in it."""
    with storage.path.open("rb") as stream:
        for chunk in storage.chunks:
            if channel in chunk.message_index_offsets:
                stream.seek(chunk.message_index_offsets[channel] + _INDEX_RECORD_START)
                size = int.from_bytes(stream.read(4), "little")
                yield from np.frombuffer(stream.read(size), "<u8")[::2].tolist()
