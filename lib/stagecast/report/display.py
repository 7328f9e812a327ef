"""Showing which steps are running."""

import os
import threading
import time
from typing import TextIO

_ERASE_LINE = "\r\x1b[K"
_BAR_WIDTH = 12
_USUAL_COLUMNS = 80


class Lines:
    """For a log or a notebook: one line when a step starts."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._started = time.monotonic()

    def say(self, text: str) -> None:
        print(text, file=self._stream, flush=True)

    def start(self, step: str) -> None:
        self.say(f"{self._clock()} {step}")

    def end(self, step: str) -> None:
        pass

    def count(self, done: int, total: int) -> None:
        pass

    def close(self) -> None:
        pass

    def _clock(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return f"{minutes:2}:{seconds:02}"


class LiveLine(Lines):
    """For a terminal: one line that is redrawn while steps run, below whatever is said."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._steps: list[str] = []
        self._share = 0.0
        self._drawing = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._tick, daemon=True).start()

    def say(self, text: str) -> None:
        self._draw(f"{text}\n")

    def start(self, step: str) -> None:
        self._steps = [*self._steps, step]  # a new list, since the clock's thread may be reading the old one
        self._draw()

    def end(self, step: str) -> None:
        self._steps = [each for each in self._steps if each != step]
        self._draw()

    def count(self, done: int, total: int) -> None:
        self._share = done / total
        self._draw()

    def close(self) -> None:
        self._closed.set()
        self._steps = []
        self._draw()

    def _tick(self) -> None:
        while not self._closed.wait(1):
            if self._steps:
                self._draw()

    def _draw(self, above: str = "") -> None:
        with self._drawing:
            self._stream.write(_ERASE_LINE + above + self._line(self._steps))
            self._stream.flush()

    def _line(self, steps: list[str]) -> str:
        if not steps:
            return ""
        bar = ("#" * round(self._share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        others = f" (and {len(steps) - 1} more)" if len(steps) > 1 else ""
        columns = os.get_terminal_size(self._stream.fileno()).columns or _USUAL_COLUMNS
        # A line that wraps could not be erased.
        return f"{self._clock()} [{bar}] {steps[0]}{others}"[: columns - 1]


def display_for(stream: TextIO) -> Lines:
    can_redraw = stream.isatty() and os.environ.get("TERM") != "dumb"
    return LiveLine(stream) if can_redraw else Lines(stream)
