"""The comparisons' tables and floors."""

import pytest

from benchmarks import report


def test_floors_are_judged_on_every_shape():
    assert report.mean_at_least("Speed-up", [1.0, 4.0], 1.9)[1:] == (pytest.approx(2.0), "met")
    assert report.at_least("Speed-up", [0.8, 4.0], 0.85)[1:] == (0.8, "missed")
    assert report.at_most("Ratio", [1.0, 1.6], 1.5)[1:] == (1.6, "missed")
    assert report.at_most("Ratio", [1.0, None], 1.5)[1:] == (None, "not measured")


def test_a_table_is_markdown_without_its_empty_columns():
    rows = [{"rows": 1, "hal µs": 4.26, "real": None, "kernel": "a"}, {"rows": 16, "hal µs": None, "kernel": "b"}]
    assert report.Table("Times", rows, [report.at_most("Ratio", [1.234], 1.5)]).markdown().splitlines() == [
        "### Times",
        "",
        "| rows | hal µs | kernel |",
        "| ---: | ---: | --- |",
        "| 1 | 4.3 | a |",
        "| 16 | - | b |",
        "",
        "- Ratio, the largest (at most 1.5): 1.23, **met**",
    ]
