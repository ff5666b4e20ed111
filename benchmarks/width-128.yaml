# A wider and deeper pair than width-80.yaml, for timing steps. Give data.train.
flops: 4e13
context: 512
training: {batch_size: 16}
recipe: plain
arms:
  bpe:
    tokenizer: {kind: bpe, vocab_size: 2048, max_bytes: 1e7}
    layout: [T4]
    width: [128]
  hnet:
    layout: [C1, [T4], C1]
    width: [64, 128]
    projections: true
    identity_skip: true
    chunker: {kind: learned, bytes_per_chunk: 5, max_length: 32, controller: true, guidance: 0.03, ratio_weight: 0}
    ngrams: [2, 3, 4, 5, 7]
    ngram_table: hashed
    ngram_rows: 6400
