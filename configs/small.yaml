# For one GPU. Give it 100 MB of text or more: data.train=PATH.
# Both arms have the same main network, and the H-Net's byte level is as large as BPE's embedding, table and head.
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
    layout: [C2, [T8], C1W1]
    width: [256, 512]
    chunker: {kind: learned}
