# Two deep and narrow arms, in which rounding has many layers to grow through. Give data.train.
flops: 1e12
context: 512
recipe: lean-lookup
curve: {max_bytes: 65536}
training: {batch_size: 4, adamw_lr: 0.015, embedding_multiplier: 10, embedding_beta2: 0.995}
arms:
  bpe:
    tokenizer: {kind: bpe, vocab_size: 1024, max_bytes: 4096000}
    layout: [T4]
    width: [48]
    mlp_ratio: 2
    ngram_rows: 1792
  hnet:
    layout: [C2, [T4], C2]
    width: [24, 48]
    mlp_ratio: 2
