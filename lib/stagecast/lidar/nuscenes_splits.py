"""Which scenes a split of nuScenes has."""

from collections.abc import Collection, Sequence
from pathlib import Path

from stagecast.atomic import read_json
from stagecast.errors import DataError, choices

_VAL = (
    "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 770-771 775 "
    "777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073"
)
_MINI_VAL = "103 916"
# For each official split, the end of the name of the version that has it.
_VERSIONS = {"train": "trainval", "val": "trainval", "test": "test", "mini_train": "mini", "mini_val": "mini"}


def scenes_of(split: str | Sequence[str], folder: Path, present: Collection[str]) -> set[str]:
    """`split` is an official one, one of the tables' splits.json, or scene names. `present` are the tables' scenes."""
    if not isinstance(split, str):
        return set(split)
    if split not in _VERSIONS:
        own = read_json(folder / "splits.json") if (folder / "splits.json").exists() else {}
        if split not in own:
            raise DataError(f"data.args.split: there is no split '{split}'. {choices(split, [*_VERSIONS, *own])}")
        return set(own[split])
    if not folder.name.endswith(_VERSIONS[split]):
        raise DataError(f"data.args.split: '{split}' is a part of v1.0-{_VERSIONS[split]}, not of {folder.name}.")
    if split == "test":
        return set(present)
    held_out = _named(_MINI_VAL if split.startswith("mini") else _VAL)
    return held_out if split.endswith("val") else set(present) - held_out


def _named(spans: str) -> set[str]:
    """The names of the scenes whose numbers are listed like `3 12-18`."""
    names = set()
    for span in spans.split():
        first, _, last = span.partition("-")
        names |= {f"scene-{number:04}" for number in range(int(first), int(last or first) + 1)}
    return names
