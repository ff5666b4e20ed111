# For a CPU: a few minutes on two cores.
data:
  train: builtin:stdlib
flops: 3e12
context: 512
curve: {max_bytes: 32768}
training: {batch_size: 8}
arms:
  bpe:
    tokenizer: {kind: bpe, vocab_size: 2048, max_bytes: 1e7}
    layout: [T3]
    width: [128]
  hnet:
    layout: [C1, [T*], W1]
    width: [64, 128]
    chunker: {kind: learned}
    ngram_rows: 32768
    attention_window: 32
