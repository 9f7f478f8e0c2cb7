"""The plugin chooses some settings by this number, and treats a recent one as the usual case."""

__version__ = "1.2.0+rehearsal"
