# `flops` picks the nearest row of `sizes`, and that fills in every key that you leave out. `parameters` sets the arms'
# size instead. Without `flops`, the budget is the one that suits `parameters`, or else 1e12.
# Both arms have the same main network, and the H-Net's table brings it to the token arm's number of parameters.
data:
  train: builtin:python
recipe: lean-lookup
rival: true
curve: {max_bytes: 65536}
training: {embedding_multiplier: 10, embedding_beta2: 0.995}
arms:
  bpe:
    tokenizer: {kind: bpe}
  hnet: {}
# The rows from the first of these budgets to the second were fitted to our own runs. `plan` says so of the others.
sizes_measured: [1e11, 1e15]
# flops, depth, width, byte_depth, byte_width, vocab_size, ngram_rows, orders, context, batch_size, muon_lr, adamw_lr,
# output_rows, mlp_ratio. A row that has output rows also gives the arms the keys of the recipe `grouped`.
sizes:
# Too small to matter. These rows give the next ones smaller neighbours.
- [4.5e8, 1, 8, 1, 8, 288, 320, [2], 512, 2, 0.03, 0.02, 128, 1]
- [1e10, 1, 16, 1, 8, 384, 768, [2], 512, 2, 0.03, 0.02, 256, 1]
- [3.2e10, 1, 24, 1, 16, 1280, 1792, [2, 3], 512, 4, 0.03, 0.02, 1000, 1]
# Fitted to our own runs at 1e11, 1e12, 1e13, 4e13, 1e14 and 1e15, with the rows between them interpolated.
- [1e11, 1, 40, 1, 24, 2560, 3584, [2, 3, 4], 512, 4, 0.03, 0.02, 2500, 1]
- [3.2e11, 1, 48, 1, 24, 2816, 3456, [2, 3, 4], 512, 4, 0.025, 0.018, 2500, 1]
- [1e12, 1, 56, 1, 32, 3072, 3328, [2, 3, 4], 512, 8, 0.02, 0.015, 2500, 1]
- [3.2e12, 1, 72, 1, 40, 4096, 3072, [2, 3, 4], 512, 12, 0.02, 0.015, 4000, 1]
- [1e13, 2, 80, 1, 48, 5120, 4608, [2, 3, 4], 512, 16, 0.02, 0.012, 5000, 1]
- [3.2e13, 2, 112, 1, 56, 5632, 4608, [2, 3, 4], 512, 24, 0.017, 0.01, 6000, 2]
- [1e14, 3, 144, 1, 64, 6144, 5120, [2, 3, 4], 512, 32, 0.015, 0.009, 7000, 2]
- [3.2e14, 4, 192, 1, 80, 6144, 5120, [2, 3, 4], 512, 48, 0.013, 0.0078, 8000, 2]
- [1e15, 4, 256, 1, 96, 6144, 5632, [2, 3, 4, 6], 1024, 40, 0.011, 0.0067, 9000, 2]
# Not measured from here on. The main network reads 60 bytes a parameter (Compute Optimal Tokenization, arXiv
# 2605.01188). The batch and the rates' exponent are DeepSeek LLM's (arXiv 2401.02954), and the vocabulary reaches 43,000
# at 2.3e21 (Tao et al., arXiv 2407.13623).
- [3.2e15, 5, 320, 1, 128, 6144, 6400, [2, 3, 4, 6], 1024, 72, 0.0097, 0.0058, 10000, 2]
# From here on, a plain head is under a quarter of the token arm's FLOPs.
- [1e16, 5, 384, 2, 160, 6144, 6400, [2, 3, 4, 6], 2048, 64, 0.0084, 0.0051, 0, 2]
- [3.2e16, 7, 448, 2, 192, 6656, 6912, [2, 3, 4, 6], 2048, 120, 0.0073, 0.0044, 0, 2]
- [1e17, 6, 640, 2, 256, 7168, 7168, [2, 3, 4, 6], 4096, 104, 0.0063, 0.0038, 0, 2]
- [3.2e17, 8, 768, 2, 320, 9216, 9216, [2, 3, 4, 6], 4096, 152, 0.0055, 0.0033, 0, 2]
- [1e18, 11, 896, 2, 384, 11264, 11264, [2, 3, 4, 6], 4096, 224, 0.0047, 0.0028, 0, 2]
- [3.2e18, 12, 1152, 2, 448, 13312, 13312, [2, 3, 4, 6], 4096, 320, 0.0041, 0.0025, 0, 2]
- [1e19, 18, 1280, 4, 512, 16384, 16384, [2, 3, 4, 6], 8192, 232, 0.0036, 0.0021, 0, 2]
- [3.2e19, 20, 1664, 4, 640, 20480, 20480, [2, 3, 4, 6, 8], 8192, 344, 0.0031, 0.0018, 0, 2]
- [1e20, 24, 2048, 4, 768, 24576, 24576, [2, 3, 4, 6, 8], 8192, 496, 0.0027, 0.0016, 0, 2]
- [3.2e20, 28, 2560, 4, 1024, 30720, 30720, [2, 3, 4, 6, 8], 8192, 720, 0.0023, 0.0014, 0, 2]
- [1e21, 35, 3072, 4, 1152, 36864, 36864, [2, 3, 4, 6, 8], 8192, 1056, 0.002, 0.0012, 0, 2]
- [3.2e21, 41, 3840, 4, 1536, 45056, 45056, [2, 3, 4, 6, 8], 8192, 1536, 0.0017, 0.001, 0, 2]
- [1e22, 51, 4608, 4, 1792, 55296, 55296, [2, 3, 4, 6, 8], 8192, 2240, 0.0015, 0.0009, 0, 2]
