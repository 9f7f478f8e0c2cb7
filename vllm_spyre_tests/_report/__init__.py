"""The reports of a run: for the terminal, as JSON, as HTML and as GitHub's job summary."""
