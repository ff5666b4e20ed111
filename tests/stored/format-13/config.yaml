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
flops: 30000000.0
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
    tokenizer: {kind: bpe, vocab_size: 280, max_bytes: 50000000}
    chunker: null
    characters: false
    alphabet_size: 256
    bytes_per_position: 1.0
    ngrams: [2, 3, 4]
    ngram_rows: 24
    ngram_table: selected
    ngram_slices: 2
    copy_orders: [1, 2, 3, 4, 6, 8]
    output_rows: 0
    output_orders: [1, 2, 3, 4, 5]
    output_slots: 32
    frequent_units: 8
    projections: true
    identity_skip: true
    heads: null
    mlp_width: null
    mlp_ratio: null
    attention_window: 128
    rotary_share: 1
    state_size: 64
    expansion: 2
    qk_norm: true
    biases: false
    norm_epsilon: 1.0e-06
    level_multipliers: null
    training: {}
    start_from: null
    losses: {}
    options: {}
  hnet:
    layout:
    - C1
    - [T1]
    - C1
    width: [8, 8]
    tokenizer: null
    chunker: {kind: learned, bytes_per_chunk: 5.0, min_positions: 1.0, pooling: select, ratio_weight: 0, guidance: 0.03, guidance_unit: character,
      controller: true, max_length: null, entropy_model: null}
    characters: true
    alphabet_size: 264
    bytes_per_position: 2.136
    ngrams: [2, 3, 4, 5, 6, 7, 8]
    ngram_rows: 16
    ngram_table: selected
    ngram_slices: 2
    copy_orders: [1, 2, 3, 4, 6, 8, 12, 16, 24]
    output_rows: 40
    output_orders: [1, 2]
    output_slots: 4
    frequent_units: 8
    projections: true
    identity_skip: true
    heads: null
    mlp_width: [0, 8]
    mlp_ratio: null
    attention_window: 128
    rotary_share: 1
    state_size: 64
    expansion: 2
    qk_norm: true
    biases: false
    norm_epsilon: 1.0e-06
    level_multipliers: null
    training: {}
    start_from: null
    losses: {}
    options: {}
