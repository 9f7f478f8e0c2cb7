"""A small plugin is read against the installed vLLM. Each wrong line ends with its finding's kind."""

import re

import pytest

from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._processes.children import Child

_FILES = {
    "__init__.py": "",
    "names.py": """
import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.v1.request import Request

def late(config: VllmConfig, requests: list[Request]):
    from vllm.utils import no_such_helper  # name
    import vllm.no_such_module  # name
    envs.VLLM_NO_SUCH_VARIABLE  # name
    config.scheduler_config.no_such_field  # name
    for request in requests:
        request.num_computed_tokens
        request.no_such_count  # name
""",
    "calls.py": """
from vllm import SamplingParams
from vllm.utils.math_utils import cdiv

def late(**given):
    cdiv(1, 2)
    cdiv(1)  # call
    cdiv(1, 2, c=3)  # call
    cdiv(1, **given)
    SamplingParams.from_optional(no_such_setting=1)  # call
""",
    "overrides.py": """
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.sample.logits_processor import LogitsProcessor

class Mine(Scheduler):
    def add_request(self):  # override
        pass

    def has_requests(self, more=None):
        return super().has_requests(more)  # call

class Half(LogitsProcessor):  # override
    def __init__(self, *args, **kwargs): pass
    def apply(self, logits): pass
    def update_state(self, batch_update): pass
""",
    "broken.py": """
from vllm.config import NoSuchConfig  # import name
""",
    "for_another_vllm.py": "from vllm.config import NoSuchConfig",
    "for_a_device.py": "import no_such_device_library",
    "guards.py": """
import contextlib
import importlib.util
import inspect
from typing import TYPE_CHECKING

import vllm
from packaging.version import Version
from vllm.utils.math_utils import cdiv

if TYPE_CHECKING:
    from vllm.config import NoSuchConfig

IS_OLD = Version(vllm.__version__) < Version("0.2")
try:
    from vllm.config import NoSuchThing
    HAS_THING = True
except ImportError:
    HAS_THING = False

def guarded(thing):
    if IS_OLD:
        from sample import for_another_vllm
        only_for_old_ones()
    if HAS_THING:
        vllm.config.NoSuchThing()
    if hasattr(vllm, "no_such_thing"):
        vllm.no_such_thing()
    if "c" in inspect.signature(cdiv).parameters:
        cdiv(1, 2, c=3)
    else:
        cdiv(1)  # call
    with contextlib.suppress(AttributeError):
        vllm.no_such_thing
    try:
        from vllm.config import Newer  # name
    except ImportError:
        from vllm.config import Older  # name
    if importlib.util.find_spec("vllm.no_such_module") is None:
        return
    import vllm.no_such_module

class Worker:
    def profile(self):
        import vllm.no_such_module  # name

def only_for_old_ones():
    vllm.profile
    return vllm.envs.VLLM_NO_SUCH_VARIABLE
""",
}


@pytest.fixture(scope="module")
def inspections(services, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("plugin") / "sample").mkdir()
    for name, text in _FILES.items():
        (folder / name).write_text(text)
    launcher = services.launcher(registry.load("eager"))
    child = Child(launcher, "vllm_spyre_tests._interface.child:main", {}, grace=0)
    try:
        child.send(folder)
        return {inspection.name: inspection for inspection in child.receive(300)}
    finally:
        child.close()


def test_each_wrong_line_is_found_and_no_other(inspections):
    marked = {
        (f"sample/{name}:{number}", f"interface.{kind}")
        for name, text in _FILES.items()
        for number, line in enumerate(text.splitlines(), start=1)
        for kind in line.partition("  # ")[2].split()
    }
    findings = [finding for inspection in inspections.values() for finding in inspection.findings]
    assert {(re.match(r"\S+:\d+", f.message)[0], f.code) for f in findings} == marked


def test_a_module_that_needs_a_device_library_is_read_and_said_not_to_be_imported(inspections):
    (note,) = inspections["imports"].notes
    assert "sample.for_a_device" in note
    assert "no_such_device_library" in note
