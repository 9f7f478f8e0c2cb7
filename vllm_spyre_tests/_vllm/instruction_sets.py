"""Remember which vector instructions the machine's C++ compiler can build.

Before inductor compiles anything for CPU, it builds and loads a small program for each instruction
set. That takes up to 20 s in each process, and none of vLLM's or the plugin's code has a part in it.
So even the engine without speed-ups uses the answers of an earlier run.
"""

import importlib
from typing import Any

from vllm_spyre_tests._base.cache import shared_cache
from vllm_spyre_tests._processes.containment import call_in_spawned_workers


def remember_from_now_on() -> None:
    call_in_spawned_workers(remember_from_now_on)
    importlib.import_module("vllm")  # it sets variables that torch reads on import
    probes = importlib.import_module("torch._inductor.cpu_vec_isa")
    # This names the compiler, its version, its flags and torch's version.
    toolchain = getattr(probes, "_get_isa_dry_compile_fingerprint", None)
    if not (toolchain and (plain := getattr(probes.VecISA, "check_build", None))):
        return

    def check_build(instructions: Any, code: str) -> bool:
        question = [probes.__file__, toolchain(instructions.build_arch_flags()), code]
        # A failure is asked again, since it may come from a full disk or a busy machine.
        if not (builds := shared_cache().get(question)):
            shared_cache().put(question, builds := plain(instructions, code))
        return bool(builds)

    probes.VecISA.check_build = check_build
