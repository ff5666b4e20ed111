# Changes to the quickstart's H-Net, one a trial, for `hchunk sweep quickstart --trials`.
- {arms.hnet.chunker.guidance: 0}
- {arms.hnet.chunker: {guidance: 0.3, ratio_weight: 1, controller: false}}
- {arms.hnet.ngrams: []}
- {arms.hnet.layout: [C1, [C1, [T1], C1], C1], arms.hnet.width: [24, 32, 48]}
- {arms.hnet.recipe: paper, arms.hnet.chunker.bytes_per_chunk: 5}
