"""Plain data: requests, what came of them, and verdicts. Nothing here runs anything."""
