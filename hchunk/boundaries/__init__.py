"""Where a model starts its chunks. Start with `segmentation`: the other modules work on what it finds.

- Finding: `segmentation`, which reads a long text through `stitching`.
- Exporting: `export_boundaries` has the file formats, `marks` the marked text, and `vectors` the chunks' vectors.
- Comparing: `compare_boundaries` scores a model against the `references`, with the measures in `agreement`.
- Distilling a tokenizer from the chunks: `distillation`.
- The boundaries over the course of training: `history`.
"""
