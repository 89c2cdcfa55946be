"""Builds the models that Nibble is shown, timed and tested with."""
