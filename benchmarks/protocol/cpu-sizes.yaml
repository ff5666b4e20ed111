# Other budgets for English. The sizes are not tuned: each arm reads about twice the text at four times the FLOPs.
- &least
  {seed: 1, flops: 1.25e11, arms.tokens.width: 24, arms.tokens.ngram_rows: 174762,
   arms.tokens.tokenizer.vocab_size: 768,
   arms.hnet.width: [16, 32], arms.hnet.ngram_rows: 262144}
- {<<: *least, seed: 2}
- {<<: *least, seed: 3}
- &middle
  {seed: 1, flops: 2e12, arms.tokens.width: 48, arms.tokens.ngram_rows: 87381,
   arms.tokens.tokenizer.vocab_size: 1536,
   arms.hnet.width: [40, 64], arms.hnet.ngram_rows: 104857, arms.tokens.mlp_ratio: 0.67, arms.hnet.mlp_ratio: 0.67}
- {<<: *middle, seed: 2}
- {<<: *middle, seed: 3}
- {seed: 1, flops: 8e12, arms.tokens.width: 64, arms.tokens.ngram_rows: 65536,
   arms.tokens.tokenizer.vocab_size: 2048,
   arms.hnet.width: [48, 96], arms.hnet.ngram_rows: 87381, arms.tokens.mlp_ratio: 1, arms.hnet.mlp_ratio: 1,
   arms.tokens.layout: [C1T2], arms.hnet.layout: [C1, [T2], C1]}
