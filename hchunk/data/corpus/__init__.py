"""Turns documents into splits, windows and batches."""
