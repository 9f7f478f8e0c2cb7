"""A request, with every field that a test or a scenario file can give it.

A scenario is a list of requests with their timing. `traits.py` explains the fields' annotations.
"""

import functools
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from vllm_spyre_tests._base.record import Record, Table
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._records.adapters import Adapter
from vllm_spyre_tests._records.constraints import Constraint
from vllm_spyre_tests._records.images import MARK, Image
from vllm_spyre_tests._records.traits import MatrixName, Rule, Trait

MAX_SAMPLES = 20_000
"""A scenario may have this many samples in all. A request counts as `n` of them."""
ControlCall = Literal[
    "sleep", "deep_sleep", "reset_prefix_cache", "reload_weights", "start_profile", "stop_profile"
]
"""Both sleeps also wake the engine. `deep_sleep` drops the weights, and loads them again."""

_Tokens = tuple[NonNegativeInt, ...]
_Logits = Annotated[float, Trait.LOGITS, Trait.ALWAYS_SENT]
_Penalty = Annotated[float, Trait.LOGITS, Rule("must be from -2 to 2", lambda p: abs(p) <= 2)]
_ALLOWED_WITH_BEAMS = {"prompt", "max_tokens", "logprobs", "phase", "n", "beam_search"}


class Request(Record):
    """One request to the engine: its prompt, its settings, and when and how it is sent.

    Unlike vLLM's, a request is greedy, asks for 5 logprobs and runs past EOS by default. The prompt
    may be given by position:

    ```python
    Request(prompts.of_length(70), max_tokens=12, temperature=0.8, seed=1, arrives_at=3)
    ```
    """

    prompt: Annotated[_Tokens, Field(min_length=1), Trait.INPUT, Trait.TOKEN_IDS]
    """The token ids that the model must see, however the request is sent."""
    max_tokens: Annotated[PositiveInt, Trait.ALWAYS_SENT] = 8
    """The most tokens to generate."""
    logprobs: Annotated[NonNegativeInt | None, Trait.ALWAYS_SENT] = 5
    """How many of the likeliest tokens get a logprob at each step. None asks for no logprobs."""
    ignore_eos: Annotated[bool, Trait.ALWAYS_SENT] = True
    """If true, the answer goes on after an end-of-sequence token."""
    skip_special_tokens: Annotated[bool, Trait.ALWAYS_SENT] = True
    """If true, the answer's text leaves special tokens out."""

    # When it is sent.
    phase: Annotated[NonNegativeInt, Trait.DELIVERY] = 0
    """Requests are sent in groups, in the order of this number. A phase starts when every request
    of the earlier phases has ended.
    """
    arrives_at: Annotated[NonNegativeInt, Trait.DELIVERY] = 0
    """The request is added before this engine step, counted from the start of its phase. Over HTTP
    it becomes a short delay.
    """
    aborted_at: Annotated[NonNegativeInt | None, Trait.DELIVERY] = None
    """The request is aborted before this engine step. Over HTTP the client hangs up instead."""
    refused: bool = False
    """If true, the engine must turn this request down."""

    # How it is sent.
    text: Annotated[str | None, Trait.INPUT] = None
    """This text is sent in place of the token ids. A pooling model needs it."""
    text_pair: Annotated[str | None, Trait.INPUT] = None
    """The document that a cross-encoder scores against `text`. Without it, `LLM.classify` gets the text."""
    messages: Annotated[tuple[dict[str, str], ...], Trait.INPUT] = ()
    """This conversation is sent in place of the token ids, to the chat endpoint or to `LLM.chat`."""
    stream: Annotated[bool, Trait.DELIVERY] = False
    """If true, a server streams the answer."""
    timed: Annotated[bool, Trait.DELIVERY] = False
    """If true, the output has the `seconds` at which each token came. A server must also stream."""
    omit_max_tokens: Annotated[bool, Trait.DELIVERY] = False
    """If true, an HTTP request omits `max_tokens`, and that field holds the expected default."""
    responses_api: Annotated[bool, Trait.DELIVERY, MatrixName("responses")] = False
    """If true, `messages` go to `/v1/responses`, which gives no logprobs."""
    extra_fields: Annotated[Table, Trait.DELIVERY] = {}
    """More fields for vLLM, which the kit passes on unchanged. A value of None removes a field.

    The answer is judged as if they were not there, so they must not change which tokens are right.
    """

    # What the modules in `_features` send and judge.
    beam_search: Annotated[bool, MatrixName("beam_search")] = False
    """If true, vLLM searches with `n` beams, which come back as the samples. The request then takes
    no sampling setting, and the other requests of its scenario must be beam searches too.
    """
    cache_salt: Annotated[
        Annotated[str, Field(min_length=1)] | None, Trait.DELIVERY, MatrixName("cache_salt")
    ] = None
    """Only requests with the same salt may share blocks of the prefix cache."""
    calls: Annotated[tuple[ControlCall, ...], Trait.DELIVERY, MatrixName("control")] = ()
    """These calls on the engine, such as `sleep`, are made just before the request arrives, or over
    HTTP before its phase. Most of them need an engine with `vllm_engine(managed=True)`.
    """
    encoder_prompt: Annotated[_Tokens | None, Trait.INPUT, Trait.TOKEN_IDS] = None
    """The encoder's input. `prompt` is then the decoder prompt that the engine should build."""
    decoder_prompt: Annotated[_Tokens | None, Trait.TOKEN_IDS] = None
    """The decoder prompt that is sent along with `encoder_prompt`, if any."""
    images: Annotated[
        tuple[Image, ...], Trait.INPUT, Trait.MAY_WAIT, Trait.BACKGROUND_WORK, MatrixName("images")
    ] = ()
    """There is one image for each `<image>` in `messages`."""
    prefilled: Annotated[PositiveInt | None, Trait.DELIVERY, Trait.BACKGROUND_WORK] = None
    """In a KV transfer, the prefill engine is first sent this many tokens of the prompt."""
    damaged: Annotated[bool, Trait.DELIVERY] = False
    """If true, the KV files that the prefill engine wrote are cut short, so that loading fails."""
    kv_transfer_params: Annotated[Table | None, Trait.DELIVERY] = None
    """The KV connector reads these. Between two engines, the kit passes them on as a proxy does."""
    adapter: Annotated[
        Adapter | None, Trait.INPUT, Trait.WEIGHTS, Trait.MAY_WAIT, Capability.LORA
    ] = None
    """A LoRA adapter. The engine needs `enable_lora`."""
    rank: Annotated[NonNegativeInt | None, Trait.DELIVERY] = None
    """The data-parallel rank that must serve the request."""
    prompt_logprobs: Annotated[
        NonNegativeInt | None, Trait.PARAMETER, Capability.PROMPT_LOGPROBS
    ] = None
    """How many of the likeliest tokens get a logprob at each position of the prompt."""
    measure: Annotated[
        Literal["memory", "work"] | None, Trait.DELIVERY, MatrixName("resources")
    ] = None
    """Measure the engine's memory or its processor time ("work") in each phase.

    Every phase must then repeat the same workload. "work" needs a fresh engine, since a used one
    may have compiled already.
    """
    tools: Annotated[tuple[Table, ...], Trait.DELIVERY, MatrixName("tool_calls")] = ()
    """The functions that a chat may call, each with its `name` and `parameters`. The test needs a
    server with `vllm_engine(reasoning=True)`.
    """
    thinking_tags: tuple[_Tokens, _Tokens] | None = None
    """The ids of `<think>` and of `</think>`, between which `thinking_token_budget` counts."""
    logprob_token_ids: Annotated[
        _Tokens,
        Trait.PARAMETER,
        Trait.TOKEN_IDS,
        Trait.MAY_BE_REFUSED,
        MatrixName("logprob_token_ids"),
    ] = ()
    """Return the logprobs of these ids, in place of the likeliest. `logprobs` must be their count.
    """
    skip_reading_prefix_cache: Annotated[
        bool, Trait.PARAMETER, Trait.DELIVERY, MatrixName("skip_reading_prefix_cache")
    ] = False
    """If true, the prompt is computed anew even if it is in the prefix cache."""

    # What a pooling request may ask for, as in `PoolingParams`.
    dimensions: Annotated[PositiveInt | None, Trait.INPUT] = None
    """Cut an embedding down to this many dimensions."""
    use_activation: Annotated[bool, Trait.INPUT] = True
    """If false, a pooled result skips its last step, such as normalising or the sigmoid."""

    # Sampling settings, as in `SamplingParams`.
    temperature: Annotated[
        _Logits, Rule("must be 0, or at least 0.01", lambda t: t == 0 or t >= 0.01)
    ] = 0.0
    """The sampling temperature. 0 is greedy, and any other value must be at least 0.01."""
    top_k: Annotated[NonNegativeInt, Trait.LOGITS, Trait.ALWAYS_SENT] = 0
    """Sample only from this many of the likeliest tokens. 0 means all."""
    top_p: Annotated[_Logits, Rule("must be above 0 and at most 1", lambda p: 0 < p <= 1)] = 1.0
    """Sample only from the likeliest tokens that together have this probability."""
    min_p: Annotated[_Logits, Rule("must be from 0 to 1", lambda p: 0 <= p <= 1)] = 0.0
    """Drop the tokens whose probability is below this share of the likeliest token's."""
    seed: Annotated[int | None, Trait.SETTING, Capability.SEEDS] = None
    """The seed for sampling."""
    repetition_penalty: Annotated[_Logits, Rule("must be above 0", lambda p: p > 0)] = 1.0
    """Above 1, this penalises the tokens of the prompt and of the answer so far."""
    presence_penalty: _Penalty = 0.0
    """This is subtracted from the logit of each token that the answer already has."""
    frequency_penalty: _Penalty = 0.0
    """This is subtracted from a token's logit for each time that the answer has it."""
    logit_bias: Annotated[
        dict[NonNegativeInt, float],
        Trait.LOGITS,
        Trait.TOKEN_IDS,
        Rule(
            "must be from -100 to 100", lambda biases: all(abs(b) <= 100 for b in biases.values())
        ),
    ] = {}
    """A number to add to the logit of each of these ids, from -100 to 100."""
    min_tokens: Annotated[NonNegativeInt, Trait.LOGITS] = 0
    """The answer may not stop before it has this many tokens."""
    stop: Annotated[tuple[str, ...], Trait.SETTING, Rule("must not be empty strings", all)] = ()
    """The answer ends at the first of these texts."""
    include_stop_str_in_output: Annotated[bool, Trait.SETTING] = False
    """If true, the answer's text keeps the stop text that ended it."""
    stop_token_ids: Annotated[_Tokens, Trait.SETTING, Trait.TOKEN_IDS] = ()
    """The answer ends at the first of these ids."""
    allowed_token_ids: Annotated[_Tokens, Trait.LOGITS, Trait.TOKEN_IDS] = ()
    """If any are given, the answer may have only these ids."""
    bad_words: Annotated[
        tuple[str, ...],
        Trait.LOGITS,
        Rule("must not be empty strings", lambda words: all(map(str.strip, words))),
    ] = ()
    """The answer may have none of these words."""
    thinking_token_budget: Annotated[NonNegativeInt | None, Trait.LOGITS, Trait.MAY_BE_REFUSED] = (
        None
    )
    """The most tokens of reasoning before the engine must end it. This needs `thinking_tags`."""
    repetition_detection: Annotated[
        dict[Literal["min_pattern_size", "max_pattern_size", "min_count"], PositiveInt],
        Trait.SETTING,
    ] = {}
    """End the answer when a pattern of tokens repeats, as vLLM's setting of this name does."""
    detokenize: Annotated[bool, Trait.SETTING] = True
    """If false, the engine returns ids and no text."""
    n: Annotated[int, Field(gt=0, le=MAX_SAMPLES), Trait.SETTING] = 1
    """The number of samples. More than one needs a temperature or `beam_search`."""
    constraint: Annotated[
        Constraint | None, Trait.MAY_WAIT, Trait.BACKGROUND_WORK, MatrixName("structured_output")
    ] = None
    """The request asks for structured output under this constraint."""
    truncate_prompt_tokens: Annotated[
        PositiveInt | None, Trait.DELIVERY, MatrixName("truncation")
    ] = None
    """The engine must keep only this many ids from the end of the prompt. The kit moves the others
    from `prompt` to `cut_off`, so that `prompt` stays what the model must see.
    """
    cut_off: Annotated[_Tokens, Trait.DELIVERY, Trait.TOKEN_IDS] = ()
    """These ids are sent before `prompt`, and the engine must drop them."""

    def __init__(self, prompt: Any = None, **fields: Any) -> None:
        super().__init__(**fields, **({} if prompt is None else {"prompt": prompt}))

    # pydantic then skips this `__init__` for a nested request, so an error keeps its full path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="after")
    def _set_up_beam_search(self) -> Self:
        if self.beam_search:
            if others := sorted(self.compact().keys() - _ALLOWED_WITH_BEAMS):
                raise ValueError(f"beam_search does not go with {others[0]}")
            vars(self).update(logprobs=2 * self.n)  # vLLM's beam search asks for this many.
            self.model_fields_set.add("logprobs")
        return self

    @model_validator(mode="after")
    def _split_a_truncated_prompt(self) -> Self:
        keep = self.truncate_prompt_tokens
        sent = (*self.cut_off, *self.prompt) if keep else self.prompt
        edge = max(len(sent) - keep, 0) if keep else 0
        if edge and (self.text or self.messages):
            raise ValueError(
                "versions of vLLM differ in which special tokens of a text they keep, so `prompt` "
                "must be the ids that truncate_prompt_tokens leaves"
            )
        if edge or self.cut_off:
            vars(self).update(prompt=sent[edge:], cut_off=sent[:edge])
            self.model_fields_set.add("cut_off")
        return self

    @model_validator(mode="after")
    def _fields_fit_together(self) -> Self:
        marks = sum(message.get("content", "").count(MARK) for message in self.messages)
        if self.images and marks != len(self.images):
            raise ValueError(f"there are {len(self.images)} images, and {marks} {MARK} in messages")
        if self.aborted_at is not None and self.aborted_at < self.arrives_at:
            raise ValueError("aborted_at must not come before arrives_at")
        if self.prompt_logprobs is not None and (self.images or self.encoder_prompt):
            raise ValueError("prompt_logprobs are judged only for a decoder's prompt of text")
        if self.thinking_token_budget is not None and not self.thinking_tags:
            raise ValueError("thinking_token_budget needs thinking_tags")
        if self.logprob_token_ids and self.logprobs != len(self.logprob_token_ids):
            raise ValueError("logprobs must be the number of logprob_token_ids")
        if self.responses_api and self.logprobs is not None:
            raise ValueError("with responses_api, logprobs must be None")
        if (self.responses_api or self.tools) and not self.messages:
            raise ValueError("responses_api and tools need messages")
        return self

    @model_validator(mode="after")
    def _is_valid_for_vllm(self) -> Self:
        if self.refused:
            return self
        if self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens must not exceed max_tokens")
        if self.n > 1 and not (self.temperature > 0 or self.beam_search):
            raise ValueError("n above 1 needs a temperature")
        if broken := [
            f"{n} {rule.message}" for n, rule in _RULES if not rule.holds(getattr(self, n))
        ]:
            raise ValueError("; ".join(broken))
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """The sampling settings that are not at their default."""
        return self._given(SETTINGS)

    @property
    def changes_logits(self) -> bool:
        """True if a setting or a constraint comes between the model's logits and the token."""
        return self.constraint is not None or bool(self._given(LOGIT_SETTINGS))

    @property
    def is_unseeded(self) -> bool:
        """True if its tokens are sampled with no seed, so that they differ from run to run."""
        return bool(self.temperature) and self.seed_of(0) is None

    @property
    def capabilities(self) -> set[Capability]:
        """The capabilities that a backend needs to serve this request."""
        return {CAPABILITY_OF[name] for name in self._given(CAPABILITY_OF)}

    @property
    def matrix_rows(self) -> set[str]:
        """The features that this request asks for, as rows of the support matrix."""
        return {MATRIX_ROW_OF[name] for name in self._given(MATRIX_ROW_OF)}

    def given(self, trait: Trait) -> dict[str, Any]:
        """Return the fields that have this trait and are not at their default."""
        return self._given(fields_with(trait))

    def without(self, *names: str) -> Self:
        """Return a copy with these fields at their default. Resetting `temperature` resets `n`."""
        if "temperature" in names:
            names += ("n",)
        return self.but(**{name: _DEFAULTS[name] for name in names})

    def seed_of(self, sample: int) -> int | None:
        """Return the seed of one of the `n` samples. To vLLM, a seed of -1 means none."""
        return None if self.seed is None or self.seed == -1 else self.seed + sample

    def sampling_params(self) -> dict[str, Any]:
        """Return the arguments of `SamplingParams` that the server takes in the same form."""
        params = {name: getattr(self, name) for name in fields_with(Trait.ALWAYS_SENT)}
        params |= self._given((*SETTINGS, *fields_with(Trait.PARAMETER)))
        return {name: list(v) if isinstance(v, tuple) else v for name, v in params.items()}

    def pooling_params(self) -> dict[str, Any]:
        """Return the arguments of `PoolingParams`, which the server takes too."""
        return self._given(("dimensions", "use_activation")) | self.extra_fields

    def refusable(self, capabilities: Iterable[Capability]) -> set[str]:
        """Name the rows of the support matrix for which an engine may refuse this request."""
        optional = (MATRIX_ROW_OF[name] for name in self.given(Trait.MAY_BE_REFUSED))
        return {*map(str, self.capabilities.difference(capabilities)), *optional}

    def _given(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: v for name in names if (v := getattr(self, name)) != _DEFAULTS[name]}


_DEFAULTS = {name: declared.default for name, declared in Request.model_fields.items()}
_ANNOTATIONS = [
    (name, note) for name, field in Request.model_fields.items() for note in field.metadata
]
_RULES = [(name, note) for name, note in _ANNOTATIONS if isinstance(note, Rule)]


@functools.cache
def fields_with(*traits: Trait) -> tuple[str, ...]:
    """Return the names of the fields of `Request` that have any of these traits."""
    return tuple({name: None for name, note in _ANNOTATIONS if note in traits})


LOGIT_SETTINGS = fields_with(Trait.LOGITS)
SETTINGS = fields_with(Trait.LOGITS, Trait.SETTING)
CAPABILITY_OF = {name: note for name, note in _ANNOTATIONS if isinstance(note, Capability)}
"""For each field that a backend may lack, this is the capability that it needs."""
MATRIX_ROW_OF = {
    name: str(CAPABILITY_OF.get(name, name)) for name in (*CAPABILITY_OF, *SETTINGS)
} | {name: note.name for name, note in _ANNOTATIONS if isinstance(note, MatrixName)}
"""For each field that the support matrix lists, this is the name of its row."""
