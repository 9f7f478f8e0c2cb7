"""Each file here holds one check, which has the file's name. `registry.py` finds them."""
