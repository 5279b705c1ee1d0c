"""Verglas inside other libraries' models."""
