"""The ways to take a step (eager, compiled, or as a CUDA graph), and the check that chooses among them."""
