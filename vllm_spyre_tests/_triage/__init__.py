"""Triage finds a failure's smallest case and its layer, and writes files that reproduce it."""
