import pytest

from stagecast import Capacity
from stagecast.errors import ConfigError
from stagecast.model.config import ShapeRange
from stagecast.runtime.backends.signature import resolve_profile

DECLARED = {"x": ["rows", 8], "mask": ["rows"], "fixed": [3]}
SEEN = [{"x": [rows, 8], "mask": [rows], "fixed": [3]} for rows in (30, 10, 20)]


def span(low, usual, high, *rest):
    return ShapeRange(min=[low, *rest], opt=[usual, *rest], max=[high, *rest])


@pytest.mark.parametrize(
    ("capacities", "configured", "rows"),
    [
        ({}, {}, (1, 20, 60)),
        ({"rows": Capacity(500)}, {}, (1, 20, 500)),
        ({"rows": Capacity(500, min=25)}, {}, (25, 25, 500)),
        ({"rows": Capacity(500, min=1, opt=250)}, {}, (1, 250, 500)),
        ({"rows": Capacity(500)}, {"mask": span(2, 3, 40)}, (2, 3, 40)),
    ],
)
def test_config_comes_before_capacities_and_those_before_frames(capacities, configured, rows):
    assert resolve_profile(DECLARED, SEEN, capacities, configured) == {
        "x": span(*rows, 8),
        "mask": span(*rows),
    }


@pytest.mark.parametrize(
    ("configured", "message"),
    [
        ({"x": span(1, 2, 3, 9)}, "axis 1 is static, of size 8"),
        ({"x": span(1, 2, 3)}, "has 1 axes"),
        ({"x": span(1, 2, 3, 8), "mask": span(1, 2, 4)}, "Make them equal"),
        ({"maks": span(1, 2, 3)}, "Did you mean 'mask'"),
    ],
)
def test_a_profile_that_contradicts_the_graph_is_refused(configured, message):
    with pytest.raises(ConfigError, match=message):
        resolve_profile(DECLARED, SEEN, {}, configured)
