"""The section `data`: where frames come from, and how they are split."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import (
    NonNegativeInt,
    PositiveInt,
    model_validator,
)
from typing_extensions import Self

from stagecast.model import extensions
from stagecast.model.config.section import Factory, ImportPath, Section, refuse_unknown_keys


class Transform(Factory):
    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"target": value} if isinstance(value, str) else value


_READER_OPTIONS = [extension.reader_options for extension in extensions.extensions()]


class Source(Section, *_READER_OPTIONS):  # type: ignore[misc]
    """A sequence of samples: a function's result, or files in a known format."""

    target: ImportPath | None = None
    args: dict[str, Any] = {}
    format: Literal[tuple(extensions.readers())] | None = None  # type: ignore[valid-type]
    path: str | None = None
    annotations: str | None = None
    transform: Transform | None = None

    def modules(self) -> list[str]:
        """The Python modules of its reader and its transform."""
        reader = self.target or extensions.readers()[str(self.format)]
        modules = [reader.partition(":")[0]]
        if self.transform:
            modules.append(self.transform.module)
        return modules

    def reader_options(self) -> dict[str, Any]:
        names = {name for options in _READER_OPTIONS for name in options.model_fields}
        return self.model_dump(include=names, exclude_none=True)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.target and (self.format or self.path or self.reader_options()):
            raise ValueError("give either `target` with `args`, or `format` with `path`, not both")
        if not self.target and not (self.format and self.path):
            raise ValueError("give either `target` with `args`, or `format` with `path`")
        if self.annotations and self.format != extensions.IMAGES:
            raise ValueError(f"`annotations` is for `format: {extensions.IMAGES}`")
        return self


class Data(Section):
    """`all` is split between the parts that have no source of their own."""

    all: Source | None = None
    calibrate: Source | None = None
    verify: Source | None = None
    evaluate: Source | None = None
    calibration_frames: PositiveInt = 4
    verification_frames: PositiveInt = 8
    seed: NonNegativeInt = 0
    sequence: bool = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        """The keys of a source may stand directly under `data`, and then mean `all`."""
        if not isinstance(value, dict):
            return value
        refuse_unknown_keys(value, {*cls.model_fields, *Source.model_fields})
        source = {key: item for key, item in value.items() if key in Source.model_fields}
        rest = {key: item for key, item in value.items() if key not in source}
        if "transform" in source:
            # Each part that reads files needs the transform too, or the model would get them raw.
            file_parts = [key for key, item in rest.items() if isinstance(item, dict) and "format" in item]
            for key in file_parts:
                rest[key] = {"transform": source["transform"]} | rest[key]
            if file_parts and len(source) == 1:  # it was given only for those parts
                return rest
        if source and "all" in rest:
            raise ValueError("a source is given both directly and under `all`; keep one")
        return {**rest, "all": source} if source else rest

    def modules(self) -> list[str]:
        """The Python modules of all its sources."""
        sources = filter(None, [self.all, self.calibrate, self.verify, self.evaluate])
        return [module for source in sources for module in source.modules()]

    @model_validator(mode="after")
    def _has_frames(self) -> Self:
        if not self.all and not (self.calibrate and self.verify):
            raise ValueError("give `target`, or `format` and `path`, or both `calibrate` and `verify`")
        return self
