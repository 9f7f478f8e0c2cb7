"""Find a model's files, and tell its kind and identity from them."""
