"""Showing which jobs are running."""

import os
import threading
import time
from collections.abc import Hashable
from typing import TextIO

LONG_SILENCE_SECONDS = 30
_TICK_SECONDS = 1.0
_ERASE_LINE = "\r\x1b[K"
_BAR_WIDTH = 12
_USUAL_COLUMNS = 80


class Display:
    """What the two displays share: the list of running jobs, a clock, and a thread that ticks until `close`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._started = time.monotonic()
        self._running: list[str] = []
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_ticking, daemon=True).start()

    def say(self, text: str) -> None:
        raise NotImplementedError

    def start(self, job: str, step: Hashable = None) -> None:
        """`job` is the text to show. Jobs with the same `step` do the same work, on different graphs or frames."""
        with self._lock:
            self._running.append(job)

    def end(self, job: str) -> None:
        with self._lock:
            self._running = [each for each in self._running if each != job]

    def count(self, done: int, total: int) -> None:
        pass

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._running = []

    def _keep_ticking(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with self._lock:
                if self._running:
                    self._tick()

    def _tick(self) -> None:
        raise NotImplementedError

    def _clock(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return f"{minutes:2}:{seconds:02}"


class Lines(Display):
    """For a log or a notebook: one line for the first job of each step.

    A later job gets a line only when nothing was written for a while, so that a long run shows where it is.
    """

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._last_written = time.monotonic()
        self._listed_steps: set[Hashable] = set()
        self._unlisted_jobs: set[str] = set()
        self._has_explained = False

    def say(self, text: str) -> None:
        with self._lock:
            print(text, file=self._stream, flush=True)
            self._last_written = time.monotonic()

    def start(self, job: str, step: Hashable = None) -> None:
        with self._lock:
            super().start(job)
            if step is None or step not in self._listed_steps:
                self._listed_steps.add(step)
                self.say(f"{self._clock()} {job}")
                return
            if not self._has_explained:
                self._has_explained = True
                self.say(f"{self._clock()} (only the first job of each step is listed, unless the others take long)")
            self._unlisted_jobs.add(job)

    def _tick(self) -> None:
        if time.monotonic() - self._last_written < LONG_SILENCE_SECONDS:
            return
        for job in self._running:
            if job in self._unlisted_jobs:
                self.say(f"{self._clock()} {job}")
                self._unlisted_jobs.remove(job)
                return


class LiveLine(Display):
    """For a terminal: one line that is redrawn while jobs run, below whatever is said."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._share_done = 0.0

    def say(self, text: str) -> None:
        self._draw(f"{text}\n")

    def start(self, job: str, step: Hashable = None) -> None:
        super().start(job)
        self._draw()

    def end(self, job: str) -> None:
        super().end(job)
        self._draw()

    def count(self, done: int, total: int) -> None:
        self._share_done = done / total
        self._draw()

    def close(self) -> None:
        super().close()
        self._draw()

    def _tick(self) -> None:
        self._draw()

    def _draw(self, above: str = "") -> None:
        with self._lock:
            self._stream.write(_ERASE_LINE + above + self._line())
            self._stream.flush()

    def _line(self) -> str:
        if not self._running:
            return ""
        first, *others = self._running
        bar = ("#" * round(self._share_done * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        more = f" (and {len(others)} more)" if others else ""
        columns = os.get_terminal_size(self._stream.fileno()).columns or _USUAL_COLUMNS
        # A line that wraps could not be erased.
        return f"{self._clock()} [{bar}] {first}{more}"[: columns - 1]


def display_for(stream: TextIO) -> Display:
    can_redraw = stream.isatty() and os.environ.get("TERM") != "dumb"
    return LiveLine(stream) if can_redraw else Lines(stream)
