"""This package starts vLLM, sends it requests, and reads what it does.

A module whose name ends in `_child` is the entry point of a child process that imports vLLM.
"""
