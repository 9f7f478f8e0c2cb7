"""The reports of a run: for the terminal, as JSON, as HTML and as GitHub's job summary."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["architectures", "html", "stored", "support_files", "text"],
    submod_attrs={
        "comparison": ["Comparison"],
        "folder": ["ReportFolder"],
        "rows": ["Row"],
        "tally": ["Tally"],
    },
)
