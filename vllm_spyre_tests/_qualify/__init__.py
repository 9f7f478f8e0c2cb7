"""The command `qualify`: which requests it sends, and when it stops."""
