"""Reads finished runs again: their models, their text, and the ranking of their settings."""
