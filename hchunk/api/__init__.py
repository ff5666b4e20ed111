"""What `import hchunk` offers. Nothing is imported here, since only some of it needs torch."""
