"""The fuzzer draws random workloads, and searches for one that goes wrong."""
