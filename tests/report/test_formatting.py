"""Check the text form of numbers, names and tables."""

import pytest

from rrlab.report.formatting import (
    TextTable,
    drop_blank_columns,
    format_additional_requests,
    format_number,
    format_percent,
    format_points,
    join_names,
)


@pytest.mark.parametrize(
    ("format_value", "value", "expected"),
    [
        (format_number, None, ""),
        (format_number, 0, "0"),
        (format_number, 1.2345, "1.23"),
        (format_number, 99.96, "100"),
        (format_number, 12345.6, "12,346"),
        (format_points, -0.04, "+0.0"),
        (format_points, -1.26, "-1.3"),
        (format_percent, 0.001, "<1%"),
        (format_percent, 0.999, ">99%"),
        (format_percent, 1, "100%"),
    ],
)
def test_values_are_rounded_for_display(format_value, value, expected):
    assert format_value(value) == expected


def test_join_names_counts_names_beyond_maximum():
    assert join_names(["a", "b", "c", "d"], max_count=2) == "a, b and 2 more"


def test_additional_requests_are_omitted_if_no_number_suffices():
    assert format_additional_requests(1200, 0).startswith("About 1,200 more scored requests would")
    assert format_additional_requests(1200, None) == ""


def test_only_entirely_blank_columns_are_dropped():
    table = TextTable(["name", "blank", "partial"], [["a", "", ""], ["b", "", "1"]])
    assert drop_blank_columns(table) == TextTable(["name", "partial"], [["a", ""], ["b", "1"]])
