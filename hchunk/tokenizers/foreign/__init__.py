"""Other formats of tokenizer. Each is converted to a tokenizer.json, which is what a model's folder holds."""
