"""Decide which engines a run covers, and which tests run on each. Nothing here starts one."""
