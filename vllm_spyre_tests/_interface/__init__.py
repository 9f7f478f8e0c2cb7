"""Reads a plugin against the installed vLLM. It runs in a process of its own, and starts no engine."""
