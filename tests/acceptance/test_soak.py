"""The short form of `python -m benchmarks.soak`."""

from argparse import Namespace

import pytest

from benchmarks import soak


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("broker", "acks", "faults"), [("rabbitmq", "late", 9), ("redis", "early", 13)]
)
def test_a_short_soak(tmp_path, broker, acks, faults):
    options = Namespace(
        fires=1000, faults=faults, seconds=10, seed=1, database="postgresql", broker=broker,
        acks=acks, round=2, keep=tmp_path / "soak",
    )  # fmt: skip

    figures = {figure.name: figure for figure in soak.measure(options)}

    assert [figure for figure in figures.values() if "MISSED" in figure.verdict] == []
    assert (figures["fires"].value, figures["faults"].value) == (1000, faults)
