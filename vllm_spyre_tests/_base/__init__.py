"""What every other part needs: the base of records, terms, errors, files and the log."""
