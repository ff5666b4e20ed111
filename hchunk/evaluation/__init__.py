"""Bits per byte, intervals and boundaries."""
