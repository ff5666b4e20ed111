"""Other projects: the Hugging Face Hub, transformers and the official H-Net."""
