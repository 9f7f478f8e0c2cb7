"""A kernel that Triton compiles while requests run is seen. Triton compiles it here with no GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from vllm_spyre_tests._vllm import Compilations

ENGINE = """
import os
from vllm_spyre_tests._vllm import compilations

compilations.announce_from_now_on()
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def fill(out):
    tl.store(out, 1.0)

source = triton.compiler.ASTSource(fill, {"out": "*fp32"})
for _ in range(2):
    triton.compile(source, target=GPUTarget("cuda", 90, 32))
    os.write(2, b"one call has ended")
"""


def found_in(log, no_speedups=True):
    backend = SimpleNamespace(compilations=lambda _: [], compiles_each_length=False)
    spec = SimpleNamespace(backend=backend, options=SimpleNamespace(no_speedups=no_speedups))
    spec.setup = SimpleNamespace(multimodal=False)
    child = SimpleNamespace(log_size=lambda: 0, log=lambda *_, **__: log)
    facts = SimpleNamespace(platform="vllm.platforms.cuda.CudaPlatform")
    return Compilations(spec, child, facts).read([])["compilations"]


def test_a_kernel_counts_when_it_is_compiled_on_the_engine_without_speedups(tmp_path):
    pytest.importorskip("triton.knobs")
    (script := tmp_path / "engine.py").write_text(ENGINE)
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "kernels"), "TRITON_INTERPRET": "0"}
    ran = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    compiled, loaded, _ = ran.stderr.split("one call has ended")
    assert found_in(compiled) == ["Triton compiled fill"]
    assert found_in(compiled, no_speedups=False) == found_in(loaded) == []
