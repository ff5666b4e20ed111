"""Plumbing that knows nothing of models: files, locks, workers, progress, the Hub, and the base of results."""
