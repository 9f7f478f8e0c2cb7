"""Plain data, and how it is stored. Nothing here knows about engines or models."""
