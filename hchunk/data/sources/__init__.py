"""Finds the files that a path, a folder, a glob, a Hub name or a list of texts stands for."""
