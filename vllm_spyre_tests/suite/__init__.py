"""The conformance tests. They name capabilities, never backends."""
