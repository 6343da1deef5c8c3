"""The short form of `python -m benchmarks.soak`."""

from argparse import Namespace

import pytest

from benchmarks import soak


@pytest.mark.timeout(600)
def test_a_short_soak(tmp_path):
    options = Namespace(
        fires=1000, faults=9, seconds=10, seed=1, database="postgresql", keep=tmp_path / "soak"
    )

    figures = {figure.name: figure for figure in soak.measure(options)}

    assert [figure for figure in figures.values() if "MISSED" in figure.verdict] == []
    assert (figures["fires"].value, figures["faults"].value) == (1000, 9)
