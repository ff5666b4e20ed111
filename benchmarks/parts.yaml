# Trials for `hchunk sweep auto --trials`: the four rows of "What each part is worth" in docs/results.md.
# Selected n-grams and copying, as `auto` has them.
- arms.bpe.ngram_table: selected
  arms.hnet.ngram_table: selected
# Selected n-grams, and no copying.
- &no-copying
  arms.bpe.copy_orders: []
  arms.hnet.copy_orders: []
# Hashed n-grams and copying.
- &hashed
  arms.bpe.ngram_table: hashed
  arms.bpe.ngrams: [2]
  arms.bpe.ngram_slices: 1
  arms.hnet.ngram_table: hashed
  arms.hnet.ngrams: [2, 3, 4]
  arms.hnet.ngram_slices: 1
  arms.hnet.chunker.guidance_unit: byte
# Hashed n-grams, and no copying.
- <<: [*hashed, *no-copying]
