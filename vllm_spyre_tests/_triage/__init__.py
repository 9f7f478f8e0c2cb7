"""From a failure to its edge, its layer, and files that reproduce it."""
