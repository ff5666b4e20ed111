"""Times kernels and whole steps."""
