"""The language model: an embedding, a recursive stage and a head. Read network.py, and then stage.py.

A level is the sequence of bytes or tokens, or of one stage's chunks. Each level is one flat tensor, with the batch's
windows end to end. Shapes use T for a level's positions, K for its chunks, D for its width, and B for the rows of a
decoding step. A `flops` method counts the matrix products of one forward pass, for sequences of the given lengths.
"""
