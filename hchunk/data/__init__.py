"""Reads a corpus: sources/ finds files, formats/ turns them into documents, and corpus/ makes splits and windows."""
