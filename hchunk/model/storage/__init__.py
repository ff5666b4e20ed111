"""A model's folder: saving, loading, checking, and starting from it."""
