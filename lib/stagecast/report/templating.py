"""The templates of pages and pictures. Jinja escapes every name that comes from a user."""

import json
import math
from functools import cache
from typing import Any

import jinja2


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stagecast.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"cell": _cell, "multiple": _multiple, "pretty": _pretty}
    return environment


def _multiple(factor: float) -> str:
    return f"{factor:.0%} of" if factor <= 1 else f"{factor:.3g} times"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.4g}"  # pandas marks a missing value with NaN
    return "" if value is None else str(value)


def _pretty(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False)
