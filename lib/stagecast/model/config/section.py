"""What all sections of config share: shorthands are expanded, and unknown keys are refused."""

from __future__ import annotations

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
    def _read(cls, value: Any) -> Any:
        value = cls.expand({} if value is None else value)
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKey(str(key), choices(key, cls.model_fields))
        return value

    @classmethod
    def expand(cls, value: Any) -> Any:
        """The long form of a section that has a shorthand."""
        return value


class UnknownKey(ValueError):
    def __init__(self, key: str, advice: str) -> None:
        super().__init__(f"unknown key. {advice}")
        self.key = key


class Factory(Section):
    target: ImportPath
    args: dict[str, Any] = {}

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]
