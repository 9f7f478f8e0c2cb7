"""The plugin imports one table from this package."""
