"""What stagecast 0.1.0 wrote into a project. It kept receipts, where later releases keep a ledger."""

from contextlib import suppress
from pathlib import Path

from stagecast.atomic import read_json
from stagecast.hashing import file_hash
from stagecast.runtime.paths import INDEX_PAGE, REPORT, SUMMARY
from stagecast.workflow.paths import Work

# No receipt listed these two, so they are known by how they start.
_OVERVIEW_MARKS = {INDEX_PAGE: "<title>Deployments · stagecast</title>", SUMMARY: "\ufeffmodel,precision,verdict"}


def files_of_first_release(model: str) -> dict[str, str]:
    """Paths and hashes, from the receipts."""
    files: dict[str, str] = {}
    for receipt in (Work(model).folder / "receipts").glob("*.json"):
        with suppress(ValueError, KeyError):
            files |= read_json(receipt)["files"]
    # Each target's report was also copied one folder up, without a receipt.
    copies = {str(Path(name).parents[1] / REPORT): known for name, known in files.items() if name.endswith(REPORT)}
    return files | copies


def unlisted_overview() -> dict[str, str]:
    """Paths and hashes of the index page and the summary, if 0.1.0 wrote them."""
    files = {}
    for path, mark in _OVERVIEW_MARKS.items():
        if path.is_file() and mark.encode() in path.read_bytes()[:400]:
            files[str(path)] = file_hash(path)
    return files
