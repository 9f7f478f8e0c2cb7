"""A small plugin is read against the installed vLLM. Each wrong line ends with its finding's kind."""

import re

import pytest

from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._processes import Child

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
    "objects.py": """
from collections import deque

from vllm.config import VllmConfig
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

class ModelConfig:
    pass

class Queueing(Scheduler):
    def first(self):
        self.waiting.popleft()
        self.waiting.no_such_method()  # name
        self.no_such_member  # name
        self.set_by_a_subclass
        return super().first()  # name

class Subclass(Queueing):
    def prepare(self):
        self.set_by_a_subclass = 1

def patch(request: Request):
    request.added_by_the_plugin = 1

def late(config: VllmConfig, request: Request | None, own: ModelConfig, queue: deque[Request]):
    request.added_by_the_plugin
    print("é→", request.no_such_count)  # name
    config.model_config.get_vocab_size(1)  # call
    own.is_not_about_vllm
    queue.is_not_about_vllm
    request.prompt_token_ids.append(is_not_about_vllm=1)
""",
    "calls.py": """
from vllm import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.utils.platform_utils import is_pin_memory_available

def late(**given):
    is_pin_memory_available(1)  # call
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
def read(services, tmp_path_factory):
    """This gives a function that reads a package with the given files, as the suite does."""

    def read(files, **variables):
        (folder := tmp_path_factory.mktemp("plugin") / "sample").mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        launcher = services.launcher(registry.load("eager"))
        child = Child(launcher, "vllm_spyre_tests._interface:main", variables, grace=0)
        try:
            child.send(folder)
            return {inspection.name: inspection for inspection in child.receive(300)}
        finally:
            child.close()

    return read


@pytest.fixture(scope="module")
def inspections(read):
    return read(_FILES)


def _places(inspections):
    findings = [finding for inspection in inspections.values() for finding in inspection.findings]
    return {(re.match(r"\S+:\d+", finding.message)[0], finding.code) for finding in findings}


def test_each_wrong_line_is_found_and_no_other(inspections):
    marked = {
        (f"sample/{name}:{number}", f"interface.{kind}")
        for name, text in _FILES.items()
        for number, line in enumerate(text.splitlines(), start=1)
        for kind in line.partition("  # ")[2].split()
    }
    assert _places(inspections) == marked


def test_a_finding_has_vllms_dotted_name_for_a_known_failure_to_match(inspections):
    words = {f.words for inspection in inspections.values() for f in inspection.findings}
    assert words >= {
        "vllm.envs.VLLM_NO_SUCH_VARIABLE",
        "vllm.v1.request.Request.no_such_count",
        "vllm.utils.math_utils.cdiv",
        "vllm.config.model.ModelConfig.get_vocab_size",
        "vllm.v1.core.sched.scheduler.Scheduler.add_request",
    }


def test_a_module_that_needs_a_device_library_is_read_and_said_not_to_be_imported(inspections):
    (note,) = inspections["imports"].notes
    assert "sample.for_a_device" in note
    assert "no_such_device_library" in note


_ONE_FAULT = """
from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request

def late(request: Request):
    return cdiv(request.no_such_count, 2)
"""


def test_the_users_own_settings_for_ty_hide_nothing(read, tmp_path):
    settings = 'analysis.replace-imports-with-any = ["**"]\nsrc.exclude = ["**"]'
    (tmp_path / "ty").mkdir()
    (tmp_path / "ty/ty.toml").write_text(settings)
    files = {
        "__init__.py": f"import os; os.chdir({str(tmp_path / 'ty')!r})",
        "ty.toml": settings,
        "by_ty.py": _ONE_FAULT.replace("2)", "2)  # ty: ignore"),
        "by_type.py": _ONE_FAULT.replace("2)", "2)  # type: ignore"),
    }
    found = read(files, XDG_CONFIG_HOME=str(tmp_path), TY_CONFIG_FILE=str(tmp_path / "ty/ty.toml"))
    assert _places(found) == {
        (f"sample/by_{name}.py:6", "interface.name") for name in ("ty", "type")
    }


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "did not start"),
        ("echo out of memory >&2; exit 101", "exited with 101: out of memory"),
        ("echo All checks passed", "output is not what the kit expects"),
        ("""echo '{"runs": [{"results": []}]}'""", "did not report missing-argument"),
    ],
    ids=["absent", "crashes", "unreadable", "silent"],
)
def test_a_ty_that_does_not_work_leaves_names_and_calls_unread(read, tmp_path, script, reason):
    program = tmp_path / "ty"
    if script:
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    replace_ty = f"import ty; ty.find_ty_bin = lambda: {str(program)!r}"
    found = read({"__init__.py": replace_ty, "names.py": _ONE_FAULT})
    assert found["imports"].count == 2
    for inspection in (found["names"], found["calls"]):
        (note,) = inspection.notes
        assert (inspection.count, inspection.findings) == (0, ())
        assert "could not read sample with ty" in note
        assert reason in note
