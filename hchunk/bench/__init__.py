"""Times training steps, generation and kernels."""
