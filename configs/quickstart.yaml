# For a CPU: under two minutes on two cores. The arms are sized as in `auto` at 1e12 FLOPs. They have the same main
# network and the same number of parameters.
data:
  train: builtin:python
flops: 6e11
context: 512
rival: true
curve: {max_bytes: 65536}
training: {batch_size: 8, adamw_lr: 0.015, embedding_multiplier: 10, embedding_beta2: 0.995}
arms:
  bpe: &tokens
    tokenizer: {kind: bpe, vocab_size: 3072, max_bytes: 4e6}
    layout: [C1T1]
    width: [56]
    mlp_ratio: 1
    ngram_rows: 3328
  hnet:
    layout: [C1, [C1T1], C1]
    width: [32, 56]
    mlp_ratio: 1
    chunker: {kind: learned}
  unigram:  # It often beats BPE, so it is the arm to beat.
    <<: *tokens
    tokenizer: {kind: unigram, vocab_size: 3072, max_bytes: 4e6}
