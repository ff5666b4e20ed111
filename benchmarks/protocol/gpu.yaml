# The protocol in full, for one GPU. It has not been run. A run that passes four epochs says so.
preset: small
overrides:
- arms.hnet.layout=[C2, [T9], C1W1]
- "arms.hnet.chunker={bytes_per_chunk: 5, controller: true, max_length: 32}"
corpora:
  english:
    overrides: [flops=1e16]
    bpe: &bpe
    - {ngrams: [2, 3], ngram_rows: 131072}
    - {training.adamw_lr: 0.012, training.embedding_multiplier: 10, training.embedding_beta2: 0.995}
    - {training.muon_lr: 0.01}
    - {training.batch_size: 8}
    - {width: 384}
    - {layout: [T6]}
    - {layout: [C1T7]}
    - {mlp_ratio: 1.5}
    - {tokenizer.vocab_size: 4096}
    - {tokenizer.vocab_size: 16384}
    - {tokenizer.kind: superbpe}
    - {tokenizer.kind: unigram}
    hnet: &hnet
    - {ngrams: [2, 3, 4, 5, 7], ngram_rows: 1048576}
    - {training.adamw_lr: 0.012, training.embedding_multiplier: 10, training.embedding_beta2: 0.995}
    - {training.muon_lr: 0.01}
    - {training.batch_size: 8}
    - {width: [192, 384]}
    - {layout: [C2, [T6], C1W1]}
    - {layout: [C2, [T8], C1T1]}
    - {mlp_ratio: 1.5}
    - {chunker.guidance: 0.03, chunker.ratio_weight: 0}
    - {chunker.bytes_per_chunk: 3}
    - {chunker.bytes_per_chunk: 7}
    - {layout: [C1, [W1, [T8], W1], C1W1], width: [256, 384, 512], chunker.bytes_per_chunk: 7}
    controls: [bpe, dropout, stride, space, entropy, bytes]
    sizes: gpu-sizes.yaml
  python: {overrides: [flops=3e15], bpe: *bpe, hnet: *hnet, controls: [stride, space]}
  chinese: {overrides: [flops=1e15], bpe: *bpe, hnet: *hnet, controls: [stride, space]}
  dna:
    overrides: [flops=5e14]
    bpe:
    - {tokenizer.vocab_size: 512}
    - {tokenizer: {kind: kmer, k: 6}}
    - {tokenizer: {kind: kmer, k: 3}}
    - {training.muon_lr: 0.01}
    - {training.batch_size: 4}
    - {width: 384}
    hnet:
    - {ngrams: []}
    - {chunker.bytes_per_chunk: 3}
    - {chunker.guidance: 0.03, chunker.ratio_weight: 0}
    - {training.muon_lr: 0.01}
    - {training.batch_size: 4}
    - {width: [192, 384]}
    controls: [stride]
