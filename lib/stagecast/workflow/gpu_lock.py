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

    Each card has `jobs_per_gpu` places, and `alone` takes them all. Call this before the process first uses CUDA.
    A cluster's scheduler does this itself, so there `cards` is empty.
    """
    if not cards:
        yield
        return
    slots = range(jobs_per_gpu)
    slot_choices = [list(slots)] if alone else [[slot] for slot in slots]
    while True:
        # Every card's first slot is tried before any card's second, so that jobs spread over the cards.
        for wanted in slot_choices:
            for card in cards:
                with ExitStack() as held:
                    if all(_try_lock(held, card, slot) for slot in wanted):
                        os.environ["CUDA_VISIBLE_DEVICES"] = card
                        yield
                        return
        time.sleep(POLL_SECONDS)


def _try_lock(held: ExitStack, card: str, slot: int) -> bool:
    """The lock lasts until `held` is closed."""
    path = LOCKS / f"{card.replace('/', '-')}-{slot}"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(held.enter_context(path.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
