"""The judge, which compares what an engine did with the reference, Hugging Face's model.

A transcript holds some requests and the engine's outputs for them. Each check is a pure function
that takes a transcript, the reference's logprobs or embeddings, and the limits on errors. It
returns findings, which are the things that are wrong.
`transcript.py` judges one transcript, and `verdict.py` a whole test.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["registry"],
    submod_attrs={
        "checks.draws": ["Drawn", "distribution_findings"],
        "constraints": ["violation"],
        "declaring": ["DECLARED"],
        "directions": ["ErrorPool", "describe_explanation"],
        "evidence": ["Answer", "TokenStep", "prompt_as_answer"],
        "limits": ["limits_for"],
        "location": ["located"],
        "registry": ["codes"],
        "regression": ["Table", "best_explanations", "estimates"],
        "sampler": ["Draw", "choose"],
        "transcript": ["Judge"],
        "verdict": ["verdict_of"],
    },
)
