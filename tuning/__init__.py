"""Searches for a faster version of one kernel file. See docs/tuning.md."""


class TuningError(Exception):
    """What stops a search, as opposed to one trial."""
