"""Starting vLLM, sending it requests and reading it. A `_child` module runs in its process."""
