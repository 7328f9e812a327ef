"""Errors whose message is all that a user needs: what arrived, what was expected, what to do."""

import difflib
from collections.abc import Iterable


class StagecastError(Exception):
    """The base of every error that stagecast raises on purpose. Commands show its message without a traceback."""


class ConfigError(StagecastError, ValueError):
    """A config file, or an argument of `deploy`, is not valid."""


class DeclarationError(StagecastError, ValueError):
    """A model's stages contradict each other or their modules."""


class MissingNameError(DeclarationError, KeyError):
    """A stage read a name that neither the sample nor an earlier stage gave."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the message


class CheckpointError(StagecastError, ValueError):
    """A checkpoint cannot be read, or does not fit the model."""


class DataError(StagecastError, ValueError):
    """A frame or its labels cannot be read or used."""


class ExportError(StagecastError, RuntimeError):
    """A stage cannot become an ONNX graph that computes what its module does."""


class InputError(StagecastError, ValueError):
    """A tensor does not fit the graph that it was given to."""


class BackendError(StagecastError, RuntimeError):
    """A backend cannot build or run a graph here."""


class MissingPluginError(BackendError):
    """TensorRT does not know a custom operator."""


class PluginFileError(StagecastError, FileNotFoundError):
    """A TensorRT plugin library is not where it was said to be."""


class ArtifactError(StagecastError, RuntimeError):
    """A result is missing, damaged or not the one that was verified."""


def choices(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, and lists them all."""
    names = sorted(valid)
    if not names:
        return "There are none."
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.4)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}Valid: {', '.join(names)}."


def describe(error: BaseException) -> str:
    """An error's message, with its type in front unless it is one of stagecast's own."""
    return str(error) if isinstance(error, StagecastError) else f"{type(error).__name__}: {error}"
