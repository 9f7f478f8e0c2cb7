"""Random workloads, and shrinking the ones that fail."""
