"""The reference, which is what Hugging Face computes. Only this package runs transformers."""
