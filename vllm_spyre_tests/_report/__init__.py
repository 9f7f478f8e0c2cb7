"""Show verdicts: terminal, JSON, HTML and GitHub's job summary."""
