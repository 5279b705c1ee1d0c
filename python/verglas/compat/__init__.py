"""Other libraries' function signatures, as thin adapters over `verglas.torch`."""
