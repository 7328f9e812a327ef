"""A seeded part of benchmarks/conformance.py."""

import random

import pytest

from benchmarks.conformance import PARTLY_REFUSED, REFUSED, RIGHT, STOPPED, WRONG, operators, survey
from stagecast.graph.export import interception

TRANSLATED = ["atan2", "expm1", "log1p", "signbit", "nn.functional.adaptive_avg_pool2d", "nn.functional.elu", "hstack"]


@pytest.fixture(scope="module")
def database():
    return operators()


@pytest.mark.parametrize(("dynamo", "count"), [(True, 25), (False, 80)])
def test_no_operator_is_wrong(database, dynamo, count):
    results = {name: survey(database[name], dynamo, 4) for name in random.Random(0).sample(sorted(database), count)}
    assert not {name: result for name, result in results.items() if result[0] in (STOPPED, WRONG)}
    assert sum(outcome == RIGHT for outcome, _ in results.values()) > count / 4


@pytest.mark.parametrize("dynamo", [True, False])
def test_what_we_translate_is_right(database, dynamo):
    assert {name: survey(database[name], dynamo) for name in TRANSLATED} == dict.fromkeys(TRANSLATED, (RIGHT, ""))


@pytest.mark.parametrize(
    ("name", "outcomes"),
    [
        ("angle", {RIGHT}),
        ("logit", {RIGHT, PARTLY_REFUSED}),
        ("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu", {REFUSED}),
    ],
)
def test_operators_that_the_exporter_gets_wrong_in_rare_cases(database, name, outcomes):
    assert survey(database[name], dynamo=True)[0] in outcomes


@pytest.mark.parametrize("name", ["atan2", "log1p"])
def test_the_survey_sees_a_wrong_translation(database, monkeypatch, name):
    monkeypatch.setitem(interception.TRANSLATIONS, name, lambda *_: NotImplemented)
    assert survey(database[name], dynamo=True)[0] == WRONG
