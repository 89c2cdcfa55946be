"""References, case builders and drivers for the end-to-end tests."""
