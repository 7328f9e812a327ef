"""PCD files. pypcd4 decodes them, once their header is in the one form that it takes."""

import io
from pathlib import Path
from typing import IO

import numpy as np
from pydantic import ValidationError
from pypcd4 import PointCloud

from stagecast.errors import DataError
from stagecast.lidar.columns import Columns, check_count

Header = dict[str, list[str]]
PER_FIELD = ("FIELDS", "SIZE", "TYPE", "COUNT")
PADDING = "_padding"


def is_padding(field: str) -> bool:
    return field.startswith(PADDING)


def read_pcd(file: Path) -> Columns:
    try:
        with file.open("rb") as stream:
            header = _normalized(_read_header(stream))
            count = int(header["POINTS"][0])
            check_count(file, count)
            body = stream.read()
        if header["DATA"] == ["ascii"]:
            body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
        lines = "".join(f"{key} {' '.join(words)}\n" for key, words in header.items())
        rows = np.atleast_1d(PointCloud.from_fileobj(io.BytesIO(lines.encode() + body)).pc_data)
    except DataError:
        raise
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{str(problem['loc'][0]).upper()} has '{problem['input']}'. {problem['msg']}"
        raise DataError(f"{file} is not a valid PCD file: {cause}.") from None
    except Exception as error:  # pypcd4 has no exception of its own
        cause = " ".join(str(error).split())[:200]
        raise DataError(f"{file} is cut short, or is not a valid PCD file: {cause}") from error
    if len(rows) != count:
        raise DataError(f"{file}: its header says {count:,} points, but it has {len(rows):,}.")
    return {name: rows[name] for name in rows.dtype.names or ()}


def _read_header(stream: IO[bytes]) -> Header:
    header: Header = {}
    for line in stream:
        key, *words = line.decode("utf-8-sig", "replace").split() or ["#"]  # an empty line counts as a comment
        header[key] = words
        if key == "DATA":
            break
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE", "DATA") if not header.get(key)]:
        raise ValueError(f"its header has no {missing[0]} line.")
    if not header.get("POINTS") and not header.get("WIDTH"):
        raise ValueError("its header has no POINTS line.")
    return header


def _normalized(header: Header) -> Header:
    """With the defaults of older versions, a name for each padding field, and no field of length 0."""
    header = {"COUNT": ["1"] * len(header["FIELDS"]), "HEIGHT": ["1"]} | header
    if len({len(header[key]) for key in PER_FIELD}) > 1:
        raise ValueError(f"{', '.join(PER_FIELD)} differ in length.")
    header["FIELDS"] = [f"{PADDING}{place}" if name == "_" else name for place, name in enumerate(header["FIELDS"])]
    kept = [place for place, count in enumerate(header["COUNT"]) if int(count)]
    points = header.get("POINTS") or [str(int(header["WIDTH"][0]) * int(header["HEIGHT"][0]))]
    fields = {key: [header[key][place] for place in kept] for key in PER_FIELD}
    return fields | {"WIDTH": points, "POINTS": points, "DATA": header["DATA"]}
