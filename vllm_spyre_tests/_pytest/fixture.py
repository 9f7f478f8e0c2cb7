"""What a test calls: the `engine` fixture, `requires` and `assert_matches_reference`.

A transcript is the record of what the engine did with some requests. The test's recorder runs the
requests and keeps the transcripts. To judge one is to check it, chiefly against the reference,
which is Hugging Face's model.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import pytest

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.terms import Capability, Kind, Precision, Reading, Shapes
from vllm_spyre_tests._features.lora import adapters_for
from vllm_spyre_tests._fuzz.steering import Steering
from vllm_spyre_tests._fuzz.workloads import Workloads
from vllm_spyre_tests._judge.failures import describe
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.adapters import Adapter
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._session.inspections import InspectionSubject
from vllm_spyre_tests._session.recorder import EngineRecorder, Recorder

_recorders: list[Recorder] = []
"""The last of these is the running test's recorder, which `assert_matches_reference` uses."""


class Inconclusive(Exception):
    """Ends a test whose situation did not arise. What the test ran is still judged."""

    def __init__(self, reason: str, unreadable: Reading | None = None) -> None:
        super().__init__(reason)
        self.unreadable = unreadable


class Engine:
    """The engine under test. Everything that it runs is judged when the test ends."""

    def __init__(self, recorder: Recorder) -> None:
        self._any_recorder = recorder
        self.adapt: Callable[[Request], Request] = lambda request: request
        """Every request of this test passes through this function on its way to the engine."""

    @property
    def _recorder(self) -> EngineRecorder:
        return with_an_engine(self._any_recorder)

    @property
    def _spec(self) -> EngineSpec:
        return self._recorder.spec_that_ran

    @property
    def kind(self) -> Kind:
        """The kind of model that the engine runs."""
        return self._recorder.spec.setup.kind

    @property
    def precision(self) -> Precision:
        """The engine computes in this number format."""
        return self._spec.precision

    @property
    def shapes(self) -> Shapes:
        """These are the engine's sizes, such as `chunk` (`max_num_batched_tokens`). If it was
        started with none (a bare start), they are the ones that it chose.
        """
        return self._spec.setup.shapes

    @property
    def slots(self) -> int:
        """At most this many requests run at once (`max_num_seqs`)."""
        return self._spec.slots

    @property
    def facts(self) -> EngineFacts:
        """This is what the engine says about itself. Reading it starts the engine."""
        return self._recorder.start()

    @property
    def recurrent(self) -> bool:
        """True if the model has layers that keep a state, as Mamba's do."""
        return self._spec.setup.recurrent

    @property
    def external(self) -> bool:
        """True for a server that someone else started, whose `shapes` are only an assumption."""
        return self._spec.is_external

    @property
    def caps_max_tokens(self) -> bool:
        """True if a `max_tokens` that does not fit is cut down, and False if it is refused."""
        return self._spec.backend.caps_max_tokens

    @property
    def adapters(self) -> list[Adapter]:
        """These are four or more LoRA adapters: the user's, then seeded ones. The list is empty if
        none fits the model.
        """
        return list(adapters_for(self._spec))

    @property
    def combination(self) -> Mapping[str, str]:
        """In a test marked `combinations`, this maps each factor of the covering array to the engine's
        value, as in `{"mode": "prefix", "sizes": "off_grid"}`. A factor with one value is left out.
        """
        return self._recorder.spec.combination

    def has(self, capability: Capability) -> bool:
        """Say whether the engine has this capability."""
        return capability in self._spec.capabilities

    def takes(self, field: str) -> bool:
        """Say whether the installed vLLM has a field, written as in `SamplingParams.min_p`."""
        interface, _, name = field.partition(".")
        return name in self.facts.request_fields.get(interface, ())

    def need_field(self, field: str) -> None:
        """Skip the test unless the engine `takes` this field."""
        if not self.takes(field):
            pytest.skip(f"the engine is not known to have {field}")

    def room(self, prompt_length: int) -> int:
        """Return the most tokens that can follow a prompt of this length."""
        return self._spec.room(prompt_length)

    def longest_prompt(self, max_tokens: int = 1) -> int:
        """Return the length of the longest prompt that leaves room for `max_tokens`."""
        return self._spec.longest_prompt(max_tokens)

    def need_slots(self, count: int) -> None:
        """Skip the test if fewer requests than this can run at once."""
        if self.slots < count:
            pytest.skip(f"it needs {count} slots, and the engine has {self.slots}")

    def need_room(self, prompt_length: int, max_tokens: int) -> None:
        """Skip the test if such a request does not fit."""
        if self.room(prompt_length) < max_tokens:
            pytest.skip(f"the engine has no room for {prompt_length} + {max_tokens} tokens")

    def fit(self, request: Request) -> Request:
        """Return the request with as many logprobs as the kit needs to judge it sharply.

        In 16 bits that is 20, or the engine's `max_logprobs` if the request's settings change the
        logits. A request that sets `logprobs` keeps its value. The seed is dropped if the engine
        takes none. To apply this to a whole test, set `engine.adapt = engine.fit`.
        """
        if not self.has(Capability.SEEDS):
            request = request.without("seed")
        if self.precision == "float32" or "logprobs" in request.model_fields_set:
            return request
        if request.changes_logits and self.has(Capability.RAW_LOGPROBS):
            size = self._recorder.reference.vocabulary.size
            return request.but(logprobs=min(max(self.facts.max_logprobs, 5), size))
        return request.but(logprobs=self._spec.logprobs)

    def run(self, requests: Iterable[Request]) -> Transcript:
        """Send these requests, each at its own time, and return what the engine did.

        The answers are judged when the test ends.
        """
        return self._recorder.run(self._adapted(requests))

    def verify(self, requests: Iterable[Request]) -> Transcript:
        """Run these requests, and fail at once if an answer is wrong. Return the transcript."""
        __tracebackhide__ = True
        assert_matches_reference(transcript := self.run(requests))
        return transcript

    def baseline(self, requests: Iterable[Request]) -> Transcript:
        """Run requests only to learn what they give. Later calls with the same requests on this
        engine reuse the transcript. A baseline alone does not make a test pass.
        """
        return self._recorder.baseline(self._adapted(requests))

    def random_workload(self, seed: int) -> list[Request]:
        """Draw a scenario as the fuzzer does, but one that gives the same tokens on every run."""
        avoided = self._spec.failures_to_avoid
        return Workloads(self._spec, self._recorder.reference, seed, avoided, fuzzing=False).next()

    def avoiding_known_failures(self, requests: Iterable[Request]) -> list[Request]:
        """Return the requests, changed as little as may be so that they meet no known failure's
        `when`. A request runs alone, loses a setting, or as a last resort is left out.
        """
        spec = self._spec
        avoided = [
            known
            for known in spec.failures_to_avoid
            # An entry for every test covers this one too, so it need not be avoided.
            if known.spoils_the_engine or not known.is_in_every_test
        ]
        return Steering(spec, avoided).steered(self._adapted(requests))

    def restart(self) -> None:
        """Stop the engine, so that the next requests start it anew."""
        self._recorder.stop()

    def inspect(self, subject: InspectionSubject) -> None:
        """Check something that needs no request.

        "sizes" checks the sizes that the engine logs as it starts, and "shutdown" stops the engine
        and checks how it ends. The other subjects read the plugin, in a test marked `interface`.
        """
        self._any_recorder.inspect(subject)

    def inconclusive(
        self, reason: str, unless: object = False, unreadable: Reading | None = None
    ) -> None:
        """End the test as neither passed nor failed, `unless` its situation arose.

        Use this where a right engine need not do what the test is about, such as preempt a request.
        What the test ran is still judged.

        If the cause is that the kit could not read something, name it as `unreadable`. The run then
        exits with 5, unless the backend or the configuration declares that thing unreadable.
        """
        if not unless:
            raise Inconclusive(reason, unreadable)

    def _adapted(self, requests: Iterable[Request]) -> tuple[Request, ...]:
        adapted = tuple(map(self.adapt, requests))
        if not adapted:
            raise ValueError("a scenario needs at least one request")
        return adapted


def with_an_engine(recorder: Recorder) -> EngineRecorder:
    if not isinstance(recorder, EngineRecorder):
        raise UsageError("a test marked `interface` has no engine, and can only call `inspect`")
    return recorder


def requires(*capabilities: Capability) -> pytest.MarkDecorator:
    """Mark a test as needing these capabilities.

    The test is collected only in the modes that have them, and skips on a backend that lacks them.
    """
    return pytest.mark.vllm_requires(*map(Capability, capabilities))


def assert_matches_reference(transcript: Transcript) -> None:
    """Compare every token of a transcript with Hugging Face now, and fail if one is wrong.

    Under `--record-only`, the comparison is left to the command `judge`.
    """
    __tracebackhide__ = True
    if not _recorders:
        raise RuntimeError(
            "assert_matches_reference works in a test that takes the `engine` fixture"
        )
    if findings := with_an_engine(_recorders[-1]).judgement(transcript).findings:
        raise AssertionError(describe(findings))


@contextlib.contextmanager
def judged_by(recorder: Recorder) -> Iterator[None]:
    """Have `assert_matches_reference` use this recorder within the context."""
    _recorders.append(recorder)
    try:
        yield
    finally:
        _recorders.pop()
