data:
  field: text
  format: auto
  separator: null
  encoding: null
  group: book
  exclude: null
  max_bytes: null
  fasta: {upper: true, split_at_n: null}
  train: [/data/corpus.jsonl]
  validation: null
  test: null
  holdout_bytes: 2000000
  holdout_test: true
  holdout_groups: null
flops: 60000000.0
first_flops: null
context: 64
seed: 0
checkpoint_every: 10
device: cpu
precision: auto
compile: null
strategy: auto
loggers: []
curve: {points: 1, max_bytes: 500}
quote: false
rival: false
training: {batch_size: 4, micro_batch: 2, activation_checkpointing: false, optimizer: muon, muon_lr: 0.02, adamw_lr: 0.006,
  embedding_multiplier: 20.0, embedding_beta2: 0.95, router_multiplier: 0.2, weight_decay: 0.0, warmup: 0.035, decay: 0.6,
  clip: 1.0}
arms:
  bpe:
    layout: [t1]
    width: [8]
    tokenizer: {kind: bpe, vocab_size: 270, max_bytes: 50000000}
    chunker: null
    ngrams: []
    ngram_rows: 262144
    ngram_table: hashed
    ngram_slices: 1
    copy_orders: []
    projections: false
    identity_skip: false
    heads: null
    mlp_width: null
    mlp_ratio: null
    attention_window: 1024
    rotary_share: 0.5
    state_size: 128
    expansion: 2
    qk_norm: false
    biases: true
    norm_epsilon: 1.0e-05
    level_multipliers: null
    training: {}
    start_from: null
    losses: {}
    options: {}
  hnet:
    layout:
    - w1
    - [w1]
    - w1
    width: [8, 8]
    tokenizer: null
    chunker: {kind: learned, bytes_per_chunk: 2.0, pooling: select, ratio_weight: 0.03, guidance: 0.0, guidance_unit: byte,
      controller: true, max_length: null, entropy_model: null}
    ngrams: []
    ngram_rows: 262144
    ngram_table: hashed
    ngram_slices: 1
    copy_orders: []
    projections: false
    identity_skip: false
    heads: null
    mlp_width: null
    mlp_ratio: null
    attention_window: [4, 6]
    rotary_share: [0.5, 0.25]
    state_size: 4
    expansion: 1
    qk_norm: false
    biases: true
    norm_epsilon: 1.0e-05
    level_multipliers: null
    training: {}
    start_from: null
    losses: {}
    options: {}
