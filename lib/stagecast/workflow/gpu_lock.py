"""Giving a job a card of its own. Snakemake counts GPU jobs, but does not say which card each gets."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

LOCKS = Path(".stagecast/gpu-locks")
POLL_SECONDS = 0.05


@contextmanager
def own_gpu(cards: list[str], jobs_per_gpu: int, alone: bool = False) -> Iterator[None]:
    """Wait for a place on one of `cards`, and make it the only one that CUDA shows this process.

    It must come before the process first uses CUDA. A cluster's scheduler does this itself, so there
    `cards` is empty.
    """
    while cards:
        for slots in [range(jobs_per_gpu)] if alone else [[slot] for slot in range(jobs_per_gpu)]:
            for card in cards:
                with ExitStack() as held:
                    if all(_lock(held, LOCKS / f"{card.replace('/', '-')}-{slot}") for slot in slots):
                        os.environ["CUDA_VISIBLE_DEVICES"] = card
                        yield
                        return
        time.sleep(POLL_SECONDS)
    yield


def _lock(held: ExitStack, path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(held.enter_context(path.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
