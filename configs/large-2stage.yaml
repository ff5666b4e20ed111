# The Large two-stage shape of Hwang, Wang and Gu (arXiv 2507.07955), and their Transformer.
# The budget is about 100 billion tokens' worth. The optimiser and the batch are hchunk's, not the paper's.
data:
  train: builtin:python
flops: 6e20
context: 8192
# With a much smaller batch, Muon's own matrix products would rival the model's.
training: {batch_size: 256, micro_batch: 4, muon_lr: 0.005, adamw_lr: 0.001}
arms:
  bpe:
    tokenizer: {kind: bpe, vocab_size: 50257}
    layout: [T24]
    width: [1536]
    heads: [16]
    recipe: paper
  hnet:
    layout: [m4, [W1m4, [T26], m4W1], m4]
    width: [1024, 1024, 1536]
    heads: [16, 16, 16]
    mlp_width: [2816, 2816, 4096]
    attention_window: 1024
    state_size: 128
    recipe: paper
    # The rate that the paper's model reached, held by a stronger ratio loss.
    chunker: {kind: learned, bytes_per_chunk: 7.0, ratio_weight: 0.3}
