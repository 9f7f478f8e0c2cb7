"""Inductor's trial builds for each instruction set are made once, with the real compiler."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from vllm_spyre_tests._processes import CONTAINED

_ASKS = """
import json, os, pathlib, sys
from vllm_spyre_tests._vllm import instruction_sets
instruction_sets.remember_from_now_on()
from torch._inductor.cpu_vec_isa import VecNEON as NoFlags

def ask(code, flags=""):
    folder, instructions = pathlib.Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]), NoFlags()
    instructions._arch_flags = flags
    for source in folder.rglob("*.cpp"):
        source.unlink()
    return {"builds": instructions.check_build(code), "tried": any(folder.rglob("*.cpp"))}

answers = [ask("int a;"), ask("int a;"), ask("int a;", "-mno-such-set"), ask("?"), ask("?")]
pathlib.Path(sys.argv[1]).write_text(json.dumps(answers))
"""


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_only_a_success_with_the_same_code_and_flags_is_remembered(tmp_path):
    folders = {"VLLM_SPYRE_TESTS_CACHE": "kit", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    env = os.environ | CONTAINED | {name: str(tmp_path / part) for name, part in folders.items()}
    subprocess.run([sys.executable, "-c", _ASKS, tmp_path / "answers"], env=env, check=True)
    first, again, *failures = json.loads((tmp_path / "answers").read_text())
    assert (first, again) == ({"builds": True, "tried": True}, {"builds": True, "tried": False})
    assert failures == [{"builds": False, "tried": True}] * 3
