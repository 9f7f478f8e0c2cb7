"""Read and validate what the user asked for."""
