"""Verglas's benchmarks: `python -m benchmarks --help`. Each op family is a module with a `cases` function."""
