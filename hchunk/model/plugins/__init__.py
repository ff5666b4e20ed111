"""The registry of chunkers, blocks and auxiliary losses, and the checks that a plug-in must pass."""
