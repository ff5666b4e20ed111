# Other budgets for English. The sizes are not tuned.
- &least
  {seed: 1, flops: 6.25e14, arms.tokens.layout: [T4], arms.tokens.width: 256,
   arms.hnet.layout: [C1, [T5], C1W1], arms.hnet.width: [128, 256]}
- {<<: *least, seed: 2}
- {<<: *least, seed: 3}
- &middle
  {seed: 1, flops: 2.5e15, arms.tokens.layout: [T6], arms.tokens.width: 384,
   arms.hnet.layout: [C2, [T6], C1W1], arms.hnet.width: [192, 384]}
- {<<: *middle, seed: 2}
- {<<: *middle, seed: 3}
- &most
  {seed: 1, flops: 4e16, arms.tokens.layout: [T10], arms.tokens.width: 768,
   arms.hnet.layout: [C2, [T11], C1W1], arms.hnet.width: [384, 768]}
- {<<: *most, seed: 2}
- {<<: *most, seed: 3}
