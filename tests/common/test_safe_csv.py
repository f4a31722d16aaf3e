"""The formula guard that every CSV file goes through."""

import pytest

from fedloom.common.safe_csv import csv_bytes, csv_lines, escape_formula


@pytest.mark.parametrize(
    "text", ["=1+1", "@x", "+cmd", "-1+2", " =1", "\t=1", "\u200b=1", "\xa0-A1", "-1\n=2"]
)
def test_a_formula_gets_an_apostrophe(text):
    assert escape_formula(text) == f"'{text}"


@pytest.mark.parametrize("text", ["-1", "+3", "-1,5", "-1e-3", " -5 %", "--", "", " ", "a=1"])
def test_a_number_or_plain_text_stays_as_it_is(text):
    assert escape_formula(text) == text


def test_a_class_called_minus_one_keeps_its_name():
    assert csv_bytes(["shard", "-1", "=1"], [[0, 3, -4]]) == b"shard,-1,'=1\n0,3,-4\n"


def test_no_other_separator_can_split_a_formula_off_a_cell():
    line = csv_lines([["a;=1", "a\t=1", "a\r=1", "a;\t\r\n", None, "plain"]])
    assert line == b'"a;=1","a\t=1","a\r=1","a;\t\r\n",,plain\n'
