"""Where hchunk meets other projects: the Hugging Face Hub, transformers and lm-evaluation-harness."""
