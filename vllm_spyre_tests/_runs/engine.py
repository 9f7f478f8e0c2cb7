"""The `engine` fixture: all that a test can do with the engine under test."""

from collections.abc import Callable, Iterable
from typing import NoReturn

from vllm_spyre_tests._data.adapters import Adapter
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import Capability, Kind, Precision, Shapes
from vllm_spyre_tests._data.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._runs.recording import Recording
from vllm_spyre_tests._runs.workloads import Workloads


class Inconclusive(Exception):
    """Ends a test that cannot see what it is there to see. What it ran is still judged."""


class Engine:
    """The engine under test. Everything that it runs is judged when the test ends."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._target = recording.target
        self.adapt: Callable[[Request], Request] = lambda request: request
        """Every request of this test passes through it on its way to the engine."""

    @property
    def kind(self) -> Kind:
        return self._target.setup.kind

    @property
    def precision(self) -> Precision:
        return self._target.precision

    @property
    def shapes(self) -> Shapes:
        return self._target.setup.shapes

    @property
    def slots(self) -> int:
        """The most requests that run at once."""
        return self._target.slots

    @property
    def facts(self) -> EngineFacts:
        """What the engine says about itself. Asking starts it."""
        return self._recording.start()

    @property
    def external(self) -> bool:
        """It is a server that someone else started, so `shapes` is only an assumption."""
        return bool(self._target.url)

    @property
    def caps_max_tokens(self) -> bool:
        """A `max_tokens` beyond the room is cut down. Otherwise the request is refused."""
        return self._target.backend.caps_max_tokens

    @property
    def adapters(self) -> list[Adapter]:
        """Four or more to test with: the user's, then seeded ones. Empty if none fits the model."""
        return self._recording.adapters()

    def has(self, capability: Capability) -> bool:
        return capability in self._target.capabilities

    def room(self, prompt_length: int) -> int:
        """The most tokens that can follow a prompt of this length."""
        return self._target.room(prompt_length)

    def longest_prompt(self, max_tokens: int = 1) -> int:
        """The longest prompt that leaves room for `max_tokens`."""
        return self._target.longest_prompt(max_tokens)

    def run(self, requests: Iterable[Request]) -> Transcript:
        """Run a scenario."""
        return self._recording.run(self._adapted(requests))

    def baseline(self, requests: Iterable[Request]) -> Transcript:
        """Run requests only to learn what they give. Each engine configuration does it once."""
        return self._recording.baseline(self._adapted(requests))

    def random_workload(self, seed: int) -> list[Request]:
        """A scenario as the fuzzer draws them, which gives the same tokens on every run."""
        return Workloads(self._recording, seed, unseeded=False).next()

    def inconclusive(self, reason: str) -> NoReturn:
        """End the test as neither passed nor failed, unless what it ran was wrong."""
        raise Inconclusive(reason)

    def _adapted(self, requests: Iterable[Request]) -> tuple[Request, ...]:
        adapted = tuple(map(self.adapt, requests))
        if not adapted:
            raise ValueError("a scenario needs at least one request")
        return adapted
