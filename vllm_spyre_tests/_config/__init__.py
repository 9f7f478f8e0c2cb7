"""Read and validate what the user asked for."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["files"],
    submod_attrs={
        "prompt_entries": ["Conversation"],
        "prompt_files": ["read_prompts"],
        "settings": ["Options", "Settings"],
    },
)
