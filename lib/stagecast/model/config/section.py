"""What all sections of config share: shorthands are expanded, and unknown keys are refused."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    model_validator,
)

from stagecast.errors import choices

ImportPath = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _expand_and_check_keys(cls, value: Any) -> Any:
        value = cls.expand({} if value is None else value)
        if isinstance(value, dict):
            refuse_unknown_keys(value, cls.model_fields)
        return value

    @classmethod
    def expand(cls, value: Any) -> Any:
        """The long form of a section that has a shorthand."""
        return value


class UnknownKey(ValueError):
    """Carries the key, which pydantic leaves out of the location of an error that a whole section raises."""

    def __init__(self, key: str, advice: str) -> None:
        super().__init__(f"unknown key. {advice}")
        self.key = key


def refuse_unknown_keys(given: Iterable[Any], valid: Collection[str]) -> None:
    for key in given:
        if key not in valid:
            raise UnknownKey(str(key), choices(key, valid))


class Factory(Section):
    """A function or a class, named as `module:attribute`, and the keyword arguments to call it with."""

    target: ImportPath
    args: dict[str, Any] = {}

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]
