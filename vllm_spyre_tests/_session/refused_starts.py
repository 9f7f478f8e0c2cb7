"""When an engine does not start, the kit decides whether it refused or crashed. Its tests skip
after a refusal, and fail after a crash.

A refusal is a deliberate `raise`, or an `assert` with a message, in vLLM, the plugin or a library
under them. Its message must name what the test asked for, such as a feature or a size. Any other
exception is a crash, whatever its type and its words. For example, `raise ValueError("LoRA is not
supported")` is a refusal in a test of LoRA, while a `KeyError: 'lora'` from a lookup is a crash.

A backend can list what it may refuse, as the Spyre backends do. Any other refusal then fails, so
that a feature cannot vanish unnoticed, and the failure shows the line of configuration that would
accept it. The same rule holds for requests, and for control calls such as sleep.
"""

import re
from collections.abc import Iterator

from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import contents
from vllm_spyre_tests._plan.finding_switches import CONFIG
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.acceptance import advice_to_accept_refusal
from vllm_spyre_tests._records.recordings import HowItEnded, SkipCause
from vllm_spyre_tests._records.support import MATRIX_ROWS
from vllm_spyre_tests._vllm.base import NO_RAY, StartFailed
from vllm_spyre_tests._vllm.refusals import SIZES, Refusal, refusal_in

_ERROR_WORDS = {
    "tensor_parallel": r"tensor.parallel\w*",
    "quantized": r"quanti[sz]\w*|fp8|compressed.tensors",
    "embedding": r"pooling|embed\w*",
    "scoring": r"pooling|scor\w*|classif\w*|cross.encoders?",
    **{
        row.name: row.error_words for feature in FEATURES for row in feature.rows if row.error_words
    },
}
"""An error names a feature by these words. Other features go by their own name."""
_NO_KERNEL = re.compile(r"^NotImplementedError|no valid .* backend")
_ANY_SIZE = "|".join(SIZES.values())
_ARCHITECTURE = "architecture"


class EngineRefused(Exception):
    """The engine did not start, through no fault of the plugin's, so the test skips."""

    def __init__(
        self, reason: str, subject: str | None = None, skip_cause: SkipCause | None = None
    ) -> None:
        super().__init__(reason)
        self.subject = subject
        """This is what the engine refused: a feature, a switch, a checkpoint layout or a size."""
        row = subject if subject in MATRIX_ROWS else None
        self.ending = HowItEnded(skipped=reason, skip_cause=skip_cause, refused=row)


def skip_if_refused(spec: EngineSpec, failure: StartFailed) -> None:
    """Raise `EngineRefused` if the failed start was a refusal that the backend may make.

    Only an engine that exited by itself can have refused, and not one that hung or was killed. If
    the backend may not make this refusal, add to `failure` the advice on how to accept it.
    """
    crash, name = failure.crash, spec.backend.name
    if crash.exit_code is None:
        return
    # `words` is the engine's own error text, without what the kit added.
    cause, words = " ".join(crash.cause.split())[:300], crash.words or ""
    if package := spec.backend.missing_package(words):
        raise EngineRefused(f"{name} needs {package} for this model, and it is not installed")
    if spec.uses_ray and NO_RAY in words:
        raise EngineRefused(f"{name} refuses Ray: {cause}", "ray")
    unsupported = EngineRefused(
        f"{name} does not support the architecture {contents.architecture(spec.folder)}: {cause}",
        skip_cause="unsupported architecture",
    )
    claimed = spec.backend.architectures(spec.setup)
    if claimed is not None and contents.architecture(spec.folder) not in claimed:
        raise unsupported
    if not (refusal := refusal_in(failure.log.replace(str(spec.folder), "MODEL"))):
        return
    # The sweep briefly tests each architecture in vLLM's registry. A platform that lists none of
    # its own has not claimed them, so it may lack a kernel for one.
    if claimed is None and spec.model.tests == "sweep" and _NO_KERNEL.search(words):
        raise unsupported
    for subject, pattern in _refusable_subjects(spec, refusal):
        if not refusal.names(pattern):
            continue
        if subject == _ARCHITECTURE:
            raise unsupported
        user_accepts_it = spec.options_from == "user" and subject in spec.options.may_refuse
        # `may_refuse` lists the refusals that are allowed, and None allows any.
        if user_accepts_it or spec.may_refuse is None or subject in spec.may_refuse:
            raise EngineRefused(f"{name} refuses {subject}: {cause}", subject)
        advice = advice_to_accept_refusal(spec.backend.hardware, subject)
        failure.crash = crash.but(cause=f"{crash.cause}\n{advice}")
        return


def started_with(spec: EngineSpec) -> list[str]:
    """Return the engine's special features by their names in the support matrix, rarest first."""
    setup = spec.setup
    in_use = {
        **dict.fromkeys(map(str, sorted(spec.capabilities_in_use)), True),
        "ray": spec.uses_ray,
        "tensor_parallel": setup.tensor_parallel > 1,
        "quantized": spec.checkpoint.quantized,
        "images": setup.multimodal,
        setup.kind: setup.kind != "decoder",
    }
    return [name for name, is_used in in_use.items() if is_used]


def _refusable_subjects(spec: EngineSpec, refusal: Refusal) -> Iterator[tuple[str, str]]:
    """Yield each thing that this engine might refuse, with the regex that names it in an error."""
    options, backend = spec.options, spec.backend
    for word in options.may_refuse:  # In the suite, the subject is the test's layout, if any.
        yield (
            (options.layout if spec.options_from == "suite" else None) or word,
            _as_a_pattern(word.removeprefix(f"{CONFIG}.")),
        )
    if options.off_grid:  # The test has moved the sizes off their round values.
        yield "off_grid", _ANY_SIZE
    if options.label:  # The label is empty unless a test asked for options of its own.
        for feature in sorted(spec.capabilities_in_use - spec.capabilities):
            yield str(feature), _ERROR_WORDS[feature]
    if not refusal.raised_by_platform:
        return
    # The user chose no size in a bare start (vLLM's defaults), or in an engine that the suite
    # varied. `limited_sizes` are those for which the platform refuses vLLM's default.
    if spec.setup.bare or (spec.options_from == "suite" and options.label):
        yield from ((size, SIZES[size]) for size in backend.limited_sizes)
    if spec.is_optional_for_the_vendor:  # Only the kit, and not the user, asked for this engine.
        yield from ((name, _ERROR_WORDS.get(name, name)) for name in started_with(spec))
        yield from ((name, _as_a_pattern(name)) for name in options.engine_args)
        if options.label or spec.model.tests != "all":
            yield "sizes", _ANY_SIZE
        # The model that gets "all" tests may not be refused, or nearly nothing would be checked.
        if spec.model.tests != "all":
            config = contents.config(spec.folder)
            names = [contents.architecture(spec.folder), *config.get("architectures", ())]
            kinds = r"architectures?|model.types?|experts?|moe|mamba|sliding.window|head.(size|dim)"
            yield _ARCHITECTURE, "|".join([*map(_as_a_pattern, names), kinds])


def _as_a_pattern(word: str) -> str:
    """Return a regex that takes any separator, since a flag has hyphens for underscores."""
    return re.sub(r"[\W_]", ".", word)
