"""Times a config's training steps and kernels, and what trained models cost to serve."""
