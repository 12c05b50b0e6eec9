"""A few seeds of the differential test, under Inductor in CI."""

import pytest
from differential.compare import run
from without_inductor import UNDER_INDUCTOR


@pytest.mark.filterwarnings("ignore::compilepath.SlowPathWarning")
@pytest.mark.parametrize("seed", [104, 205, 209])
def test_a_drawn_case_trains_as_in_eager(seed, request):
    if not UNDER_INDUCTOR:
        request.getfixturevalue("without_inductor")
    run(seed, steps=6)
