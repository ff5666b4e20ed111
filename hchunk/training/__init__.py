"""Planning, the loop, the optimiser and checkpoints."""
