"""The section `verification`: what is compared, and how far results may differ."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)
from typing_extensions import Self

from stagecast.model.config.precisions import PRECISIONS, QUANTIZED
from stagecast.model.config.section import Factory, Section
from stagecast.model.stages import Backend

Limit = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Tolerance(Section):
    """Floats may differ by `absolute` + `relative` x the reference's largest magnitude.

    With `on_average`, their mean difference is held to that instead. Integers and booleans must be
    equal, but for a share of `mismatch`.
    """

    absolute: Limit = 0.0
    relative: Limit = 0.0
    on_average: Limit | None = None
    mismatch: Share | None = None

    @model_validator(mode="after")
    def _one_measure(self) -> Self:
        if self.on_average is not None and (self.absolute or self.relative):
            raise ValueError("`on_average` takes the place of `absolute` and `relative`; keep one or the other")
        return self

    @classmethod
    def expand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Tolerance) else {"absolute": value}


DEFAULT = "default"


def _by_precision_and_output(value: Any) -> Any:
    """Every shorthand of `tolerance`, as {precision or default: {output or default: tolerance}}."""

    def by_output(item: Any) -> Any:
        is_single = not isinstance(item, dict) or item.keys() & Tolerance.model_fields.keys()
        return {DEFAULT: item} if is_single else item

    if not isinstance(value, dict):
        return {DEFAULT: by_output(value)}
    table = {key: by_output(item) for key, item in value.items() if key in PRECISIONS}
    rest = {key: item for key, item in value.items() if key not in PRECISIONS}
    shared = by_output(rest.pop(DEFAULT)) if DEFAULT in rest else {}
    return {**table, DEFAULT: shared | by_output(rest)}


class Endpoint(Section):
    backend: Backend
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cuda"

    def __str__(self) -> str:
        return f"{self.backend}/{self.device}"


class Scenario(Section):
    ref: Endpoint
    test: Endpoint

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.ref == self.test:
            raise ValueError("ref and test are the same, so this scenario could not fail")
        return self


class Verification(Section):
    tolerance: Annotated[dict[str, dict[str, Tolerance]], BeforeValidator(_by_precision_and_output)] = {}
    # By the names of the task's gates, which are known once the model has been planned.
    agreement: dict[str, Limit] = {}
    quantized_agreement: dict[str, Limit] = {}
    metric: Factory | None = None
    saved_predictions: str | None = None
    expected_metric: Limit | None = None
    max_metric_drop: Limit = 0.01
    scenarios: Annotated[list[Scenario], Field(min_length=1)] | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return value | {key: value.get(key) or {} for key in ("agreement", "quantized_agreement")}

    def agreement_for(self, precision: str) -> dict[str, float]:
        """The limits of the task's gates. In 8 bits, `quantized_agreement` overrides `agreement` gate by gate."""
        return self.agreement | self.quantized_agreement if precision in QUANTIZED else self.agreement

    def tolerance_for(self, precision: str, *names: str) -> Tolerance | None:
        """The most specific tolerance that config gives an output that goes by any of `names`."""
        for name in (*names, DEFAULT):
            for row in (precision, DEFAULT):
                if name in self.tolerance.get(row, {}):
                    return self.tolerance[row][name]
        return None
