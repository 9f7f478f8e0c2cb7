"""One check in each file, under that file's name. `registry.py` finds them."""
