# Two arms of 0.52 million parameters each, which one core trains in minutes. Give data.train.
flops: 1e13
context: 512
curve: {points: 2, max_bytes: 32768}
training: {batch_size: 16, adamw_lr: 0.01, embedding_multiplier: 10, embedding_beta2: 0.995}
recipe: plain
arms:
  bpe:
    tokenizer: {kind: bpe, vocab_size: 2048, max_bytes: 1e7}
    layout: [T3]
    width: [80]
    mlp_ratio: 2
  hnet:
    layout: [C1, [T2], C1]
    width: [48, 80]
    mlp_ratio: 2
    projections: true
    identity_skip: true
    chunker: {kind: learned, bytes_per_chunk: 5, max_length: 32, controller: true, guidance: 0.03, ratio_weight: 0}
    ngrams: [2, 3, 4, 5, 7]
    ngram_table: hashed
    ngram_rows: 6400
