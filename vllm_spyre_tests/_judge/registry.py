"""The judge runs the kit's own checks, and any that another package or a `conftest.py` declares.

Declare a check in your backend's module, or in a module that your package names under the entry
point `vllm_spyre_tests.checks`. It then applies to the whole suite. A recorded test lists the added
checks that apply to it, so the command `judge` runs them too. On a machine without their package,
`judge` calls the test inconclusive and exits with 5.

A check in a `conftest.py` works only in the pytest run that loads that file, and a known failure
cannot name its codes.

A check that raises, or that reports a code which it did not declare, fails the test.
"""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Sequence

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._judge import checks
from vllm_spyre_tests._judge.declaring import AREAS, DECLARED, Declared
from vllm_spyre_tests._judge.hooks import JudgeHooks
from vllm_spyre_tests._records.findings import CODES_OF_NO_CHECK

_GROUPS = ("vllm_spyre_tests.checks", "vllm_spyre_tests.backends")
_KIT = __name__.partition(".")[0]


def built_in(features: Sequence[JudgeHooks]) -> dict[str, Declared]:
    """Return the kit's checks, with causes before effects: `shape` (are the outputs well formed?)
    first, and then by the part of the engine (`area`) that each points at.
    """
    names = [
        *_core_checks(),
        *(function.__name__ for feature in features for function in feature.checks),
    ]
    names.sort(key=lambda name: (name != "shape", AREAS.index(DECLARED[name].area), name))
    return {name: DECLARED[name] for name in names}


def added() -> dict[str, Declared]:
    """Return the checks that other packages and conftests have declared."""
    _load_entry_points()
    return {name: declared for name, declared in DECLARED.items() if declared.package != _KIT}


def codes(features: Sequence[JudgeHooks]) -> list[str]:
    """Return every code by which a failure can be named, such as `logprob.mean`."""
    every = (built_in(features) | added()).values()
    return [*{code: None for declared in every for code in declared.codes}, *CODES_OF_NO_CHECK]


@functools.cache
def _core_checks() -> list[str]:
    names = [module.name for module in pkgutil.iter_modules(checks.__path__)]
    for name in names:
        importlib.import_module(f"{checks.__name__}.{name}")
    return names


@functools.cache
def _load_entry_points() -> None:
    _core_checks()
    for point in (p for group in _GROUPS for p in importlib.metadata.entry_points(group=group)):
        try:
            importlib.import_module(point.module)
        except Exception as error:
            raise UsageError(f"{point.value} ({point.group}) failed to load: {error!r}") from error
