"""The `vllm-spyre-tests` command."""
