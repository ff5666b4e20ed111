"""Tensors in, tensors out: one operation a module, its PyTorch reference beside its Triton kernels.

Sequences are packed end to end. Shapes use T for positions, K for chunks and D for width. `kernels=False` selects an
operation's reference on any device.
"""
