"""What Hugging Face computes. Only this part runs transformers."""
