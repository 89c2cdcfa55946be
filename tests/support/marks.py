"""Marks for single cases of a parametrised test."""

import pytest


def slow(*values: object) -> object:
    return pytest.param(*values, marks=pytest.mark.slow)
