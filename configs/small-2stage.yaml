# `small` with two stages of chunking. Give it 100 MB of text or more: data.train=PATH.
# The middle level takes the place of one of the main network's blocks.
data:
  train: builtin:python
flops: 1e16
context: 4096
rival: true
arms:
  bpe:
    tokenizer: {kind: bpe, vocab_size: 8192}
    layout: [T8]
    width: [512]
    ngram_rows: 8192
  hnet:
    layout: [C2, [W1, [T7], W1], C1W1]
    width: [256, 384, 512]
    chunker: {kind: learned}
