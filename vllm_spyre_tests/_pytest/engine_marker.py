"""With the marker `vllm_engine`, a test asks for an engine of its own.

```python
@pytest.mark.vllm_engine(name="two_slots", shapes={"slots": 2}, env={"MY_FLAG": "1"})
def test_mine(engine, prompts): ...
```

Tests with the same options share one engine. Markers on a module, a class and a function merge, and
the nearest wins. A test skips if the backend or the model cannot give it such an engine.
`monkeypatch.setenv` also reaches the engine, but it costs a restart, since the kit cannot plan for
it.

The marker takes the keywords of `EngineOptions`, and two more that run the test on several engines:

- `each` is a list of dicts of options, and the test runs once for each dict.
- `switches=True` also runs the test under each of the backend's `switches`, and `"only"` leaves out
  the run without a switch. `"together"`, `"pairwise"` and `"alone"` use all the plugin's variables
  and vLLM's flags that the kit finds: all at once, in every pair, or one at a time.
"""

from collections.abc import Iterator
from typing import Any, get_args

import pytest

from vllm_spyre_tests._base.errors import UsageError, choose
from vllm_spyre_tests._base.options import EngineOptions, merged
from vllm_spyre_tests._base.record import validate
from vllm_spyre_tests._plan import switches
from vllm_spyre_tests._plan.spec import EngineSpec


class EngineMarker:
    """One test's `vllm_engine` markers, merged. The nearest wins, and tables merge key by key."""

    def __init__(self, test: pytest.Item, origin: str) -> None:
        given: dict[str, Any] = {}
        for mark in reversed(list(test.iter_markers("vllm_engine"))):
            if mark.args:
                raise UsageError(f"{origin} takes only keywords, such as env={{...}}")
            given = merged(given, mark.kwargs)
        self._switches, each = given.pop("switches", False), given.pop("each", [{}])
        if isinstance(self._switches, str):
            choose(self._switches, ("only", *get_args(switches.Cover)), "value of switches", origin)
        if not (isinstance(each, list | tuple) and all(isinstance(table, dict) for table in each)):
            raise UsageError(f"{origin}: each is a list of tables, one for each engine")
        self._each = [validate(EngineOptions, merged(given, table), origin) for table in each]
        try:
            for options in self._each:
                options.compact()  # this dumps them as JSON
        except ValueError:
            raise UsageError(f"{origin}: engine_args must be values that JSON can hold") from None

    def options_for(self, spec: EngineSpec) -> Iterator[EngineOptions]:
        """Yield the options of each variation of this planned engine that the test runs on.

        A tight volume is a limit on batch size times length that a full batch exceeds.
        """
        backend, setup, switch_mode = spec.backend, spec.setup, self._switches
        for options in self._each:
            if switch_mode in get_args(switches.Cover):
                # A tight volume makes requests wait and pause, which many switches affect.
                tight = {"tight": "volume"} if "volume" in backend.tight_shapes(setup) else {}
                for switched in switches.engines(spec, switch_mode):
                    yield EngineOptions(**merged(switched.compact() | tight, options.compact()))
            else:
                if switch_mode != "only":
                    yield options
                yield from (
                    options.but(switch=name) for name in backend.switches(setup) if switch_mode
                )
