"""A few seeds of the differential test, which between them take every entry point."""

import pytest
from differential.compare import run


@pytest.mark.filterwarnings("ignore::compilepath.SlowPathWarning")
@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_case_trains_as_in_eager(seed):
    run(seed, steps=5)
