# Trains a model further, on new text:
#   hchunk train finetune start_from=runs/first/hnet data.train=corpus/ flops=1e12 --out runs/tuned
# The model's shape, tokenizer and context come from its folder.
start_from: null
flops: 1e12
training: {batch_size: 8}
arms:
  tuned: {}
