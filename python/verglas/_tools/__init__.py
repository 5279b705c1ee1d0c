"""The commands of `python -m verglas`."""
