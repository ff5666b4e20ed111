# For a CPU: four vocabularies at equal FLOPs, and a larger network at the smallest of them as the control.
# Each arm has 4.3 million parameters: what a smaller vocabulary saves goes into a table of hashed token pairs.
# Afterwards: hchunk eval RUN --by frequency
data:
  train: builtin:python
flops: 5e12
context: 512
recipe: hashed
curve: {points: 5, max_bytes: 65536}
training: {batch_size: 8}
arms:
  v512: &model
    tokenizer: {vocab_size: 512, max_bytes: 1e7}
    layout: [T2]
    width: [64]
    ngram_rows: 64512
  v2048:
    <<: *model
    tokenizer: {vocab_size: 2048, max_bytes: 1e7}
    ngram_rows: 61440
  v8192:
    <<: *model
    tokenizer: {vocab_size: 8192, max_bytes: 1e7}
    ngram_rows: 49152
  v32768:
    <<: *model
    tokenizer: {vocab_size: 32768, max_bytes: 1e7}
    ngrams: []
  v512-larger:
    <<: *model
    layout: [T3]
    width: [96]
    ngram_rows: 40320
