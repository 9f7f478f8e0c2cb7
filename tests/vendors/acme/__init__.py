"""Platform plugins that restrict vLLM's CPU platform as vendors do. ACME_PLATFORM names one."""

import os


def register():
    if (name := os.environ["ACME_PLATFORM"]) == "NoDriver":
        raise OSError("libacme.so: cannot open shared object file")
    return None if name == "NoDevice" else f"acme.platforms.{name}"
