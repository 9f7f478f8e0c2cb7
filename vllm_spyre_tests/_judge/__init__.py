"""Pure functions from a transcript, the reference's numbers and limits to findings."""
