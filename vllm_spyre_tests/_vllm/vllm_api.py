"""The kit's calls into vLLM from an engine's own process.

They prepare the process before the engine starts, read the engine's configuration, and add requests
to it. Each works with vLLM 0.9 to 0.32.
"""

import contextlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from vllm_spyre_tests._base.terms import POOLING_KINDS, Kind
from vllm_spyre_tests._records.transcripts import EngineFacts
from vllm_spyre_tests._vllm import compilations, instruction_sets, ray_cluster, rendezvous, speedups
from vllm_spyre_tests._vllm.hooks import HTTP_REQUESTS, OfflineCall, VllmHooks, built, with_keys

_HUB_CACHE_CONSTANTS = {
    "huggingface_hub.constants": "HF_HUB_CACHE",
    "transformers.utils.hub": "TRANSFORMERS_CACHE",
}


def prepare(settings: dict[str, Any]) -> None:
    """Set up this process before its engine starts. `arguments.preparations` gives the settings."""
    if settings["ray_workers"]:
        ray_cluster.start(settings["ray_workers"], settings["scratch"])
    # Either way, torch's `TCPStore` listens only on loopback.
    if settings["rendezvous"]:  # the workers meet at `MASTER_ADDR` and `MASTER_PORT`
        rendezvous.host()
    else:
        rendezvous.confine()
    compilations.announce_from_now_on()
    if settings["on_cpu"]:
        instruction_sets.remember_from_now_on()
    if settings["hub_cache"]:
        _move_hub_cache(str(settings["hub_cache"]))
    if settings["forks"]:
        speedups.for_a_fork()
    if settings["eager_cpu_platform"]:
        speedups.for_vllms_cpu_platform()
    if settings["forks_with_images"]:
        _prepare_for_images()
    if settings["zeroed_memory"]:
        _zero_new_tensors()


def _move_hub_cache(folder: str) -> None:
    """Set `HF_HUB_CACHE`, also for the libraries that have read it already.

    Offline, vLLM would hand the plugin the revision's folder in place of the Hub id, and a plugin
    that drops the revision would pass. So that step is taken out, as it is when online.
    """
    from vllm.engine import arg_utils

    vars(arg_utils)["get_model_path"] = lambda model, revision=None: model
    os.environ["HF_HUB_CACHE"] = folder
    for name, constant in _HUB_CACHE_CONSTANTS.items():
        if module := sys.modules.get(name):
            setattr(module, constant, folder)


def _prepare_for_images() -> None:
    import torch

    # vLLM processes an image before it forks its workers, which would hang on the thread pool.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # `torch.empty` now gives NaN, so reading what was never written fails every time.
    torch.use_deterministic_algorithms(True, warn_only=True)


def _zero_new_tensors() -> None:
    """Make `torch.empty` and `torch.empty_like` return zeros."""
    import torch

    def zeroed(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def made(*arguments: Any, **keywords: Any) -> torch.Tensor:
            tensor = make(*arguments, **keywords)
            tensor.detach().zero_()
            return tensor

        return made

    # On first use, `with torch.device` caches the tensor constructors, so use it before patching.
    with torch.device("cpu"):
        torch.empty(0)
    torch.empty, torch.empty_like = zeroed(torch.empty), zeroed(torch.empty_like)


def facts(config: Any, features: Sequence[VllmHooks] = ()) -> EngineFacts:
    """Read the engine's `VllmConfig`, after the platform has made its changes to it."""
    from vllm.platforms import current_platform

    scheduling, platform = config.scheduler_config, type(current_platform)
    package = sys.modules[plugin_package()]
    window = config.model_config.get_sliding_window()
    parallel = config.parallel_config
    executor = _executor_name(parallel.distributed_executor_backend or "")
    # Check that Ray is really in use. Each worker is a Ray actor, except perhaps the driver.
    if executor == "ray" and ray_cluster.actors() < parallel.world_size - 1:
        executor = "one without actors"
    return EngineFacts(
        scheduler=_name(scheduling.scheduler_cls or ""),
        chunked_prefill=bool(scheduling.enable_chunked_prefill),
        prefix_caching=bool(config.cache_config.enable_prefix_caching),
        step_budget=scheduling.max_num_batched_tokens,
        slots=scheduling.max_num_seqs,
        context=config.model_config.max_model_len,
        block=config.cache_config.block_size or 0,
        window=window if isinstance(window, int) else None,
        max_logprobs=config.model_config.max_logprobs,
        multimodal=bool(config.model_config.is_multimodal_model),
        async_scheduling=bool(getattr(scheduling, "async_scheduling", False)),
        eager=bool(config.model_config.enforce_eager),
        model_runner_v2=bool(getattr(config, "use_v2_model_runner", False)),
        tensor_parallel=parallel.tensor_parallel_size,
        pipeline_parallel=parallel.pipeline_parallel_size,
        data_parallel=parallel.data_parallel_size,
        expert_parallel=parallel.enable_expert_parallel,
        executor=executor,
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        platform=_name(platform),
        plugin_path=str(Path(package.__file__ or "").parent),
        **{name: value for feature in features for name, value in feature.facts(config).items()},
    )


def plugin_package() -> str:
    """Name the top-level package of the current platform, which is `vllm` without a plugin."""
    from vllm.platforms import current_platform

    return type(current_platform).__module__.partition(".")[0]


def _executor_name(executor: Any) -> str:
    """A plugin may put its own subclass in place of vLLM's executor `mp`."""
    bases = [base.__name__ for base in getattr(executor, "__mro__", ())]
    return "mp" if "MultiprocExecutor" in bases else _name(executor)


def _name(thing: Any) -> str:
    return thing if isinstance(thing, str) else f"{thing.__module__}.{thing.__name__}"


def refusals() -> tuple[type[Exception], ...]:
    """Return the exceptions by which vLLM refuses a request. Any other exception is a bug."""
    with contextlib.suppress(ImportError):
        from vllm.exceptions import VLLMClientError

        return ValueError, VLLMClientError
    return (ValueError,)


def request_fields(kind: Kind, server: bool) -> dict[str, tuple[str, ...]]:
    """Return the fields of each class by which vLLM takes requests for this kind of model."""
    import vllm

    if not server:
        params = vllm.PoolingParams if kind in POOLING_KINDS else vllm.SamplingParams
        return {params.__name__: tuple(n for n in params.__struct_fields__ if n[0] != "_")}
    # These classes move from release to release, and the server has imported them all.
    modules = [m for name, m in [*sys.modules.items()] if re.fullmatch(r"vllm\..*protocol", name)]
    names = HTTP_REQUESTS.get(kind, HTTP_REQUESTS["decoder"])
    return {n: tuple(vars(m)[n].model_fields) for m in modules for n in names if n in vars(m)}


def add_request(llm: Any, name: str, call: OfflineCall) -> None:
    """Add a request to the engine under the id `name`, without running a step."""
    from vllm import SamplingParams

    prompt, arguments, settings = call.engine_prompt, built(call.arguments), built(call.params)
    if call.messages or call.preprocessing is not None:
        method = llm.chat if call.messages else llm.generate
        given = built(list(call.messages)) or prompt
        options = {"use_tqdm": False, **arguments, **(call.preprocessing or {})}
        if call.messages and "tokenization_kwargs" not in inspect.signature(method).parameters:
            options.pop("tokenization_kwargs", None)
        prompt, arguments = _prepared(
            llm, lambda: method(given, SamplingParams(**settings), **options)
        )
    params = SamplingParams(**settings)
    if hasattr(prompt, "request_id"):  # before 0.18, `_prepared` may give a whole request
        prompt.sampling_params.output_kind = params.output_kind
        for key, value in {"request_id": name, **call.prompt_keys}.items():
            setattr(prompt, key, value)
    else:
        prompt = with_keys(prompt, call.prompt_keys)
    llm.llm_engine.add_request(name, prompt, params, **arguments)


class _Prepared(Exception):
    """Ends a call of `LLM` before it would run the engine to its end."""


def _prepared(llm: Any, call: Callable[[], object]) -> tuple[Any, dict[str, Any]]:
    """Return the prompt and the arguments that this call of `LLM` would hand to its engine."""
    with (
        mock.patch.object(llm.llm_engine, "add_request", side_effect=_Prepared) as add,
        contextlib.suppress(_Prepared),
    ):
        call()
    prompt = add.call_args.args[1]  # it follows the request's id
    return prompt, dict(add.call_args.kwargs)
