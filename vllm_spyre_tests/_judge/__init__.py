"""The judge, which compares what an engine did with the reference, Hugging Face's model.

A transcript holds some requests and the engine's outputs for them. Each check is a pure function
from a transcript, the reference's numbers and the limits to findings: the things that are wrong.
`transcript.py` judges one transcript, and `verdict.py` a whole test.
"""
