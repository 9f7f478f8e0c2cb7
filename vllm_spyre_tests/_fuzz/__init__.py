"""Random workloads, and the search for one that goes wrong."""
