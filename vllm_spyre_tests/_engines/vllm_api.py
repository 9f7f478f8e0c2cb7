"""The one adapter over vLLM's versions, from 0.9 to 0.32. It runs in the engine's process."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

from vllm_spyre_tests._data.images import with_images
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.transcripts import EngineFacts
from vllm_spyre_tests._engines import rendezvous
from vllm_spyre_tests._models import adapters

_adapter_numbers: dict[Path, int] = {}


def prepare(order: dict[str, Any]) -> None:
    """What a process does before it starts its engine. `order` has `Launch.preparations`."""
    if order["rendezvous"]:
        rendezvous.host()
    else:
        rendezvous.confine()
    if order["forks"]:
        _keep_forking()
    if order["forks_with_images"]:
        _prepare_for_images()


def _keep_forking() -> None:
    """vLLM's CPU platform sets this variable to spawn, and each worker would import vLLM anew."""
    from vllm import envs

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"


def _prepare_for_images() -> None:
    import torch

    # vLLM processes an image before it forks its workers, which would hang on the thread pool.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # `torch.empty` now gives NaN, so reading what was never written fails every time.
    torch.use_deterministic_algorithms(True, warn_only=True)


def facts(config: Any) -> EngineFacts:
    """From the engine's `VllmConfig`, after the platform has had its say."""
    from vllm.platforms import current_platform

    scheduling, platform = config.scheduler_config, type(current_platform)
    package = sys.modules[plugin_package()]
    window = config.model_config.get_sliding_window()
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
        adapter_slots=config.lora_config.max_loras if config.lora_config else 0,
        speculates=config.speculative_config is not None,
        async_scheduling=bool(getattr(scheduling, "async_scheduling", False)),
        tensor_parallel=config.parallel_config.tensor_parallel_size,
        executor=_name(config.parallel_config.distributed_executor_backend or ""),
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        platform=_name(platform),
        plugin_path=str(Path(package.__file__ or "").parent),
    )


def plugin_package() -> str:
    from vllm.platforms import current_platform

    return type(current_platform).__module__.partition(".")[0]


def _name(thing: Any) -> str:
    return thing if isinstance(thing, str) else f"{thing.__module__}.{thing.__name__}"


def refusals() -> tuple[type[Exception], ...]:
    """What vLLM raises for a request that it will not take. Anything else is a bug."""
    with contextlib.suppress(ImportError):
        from vllm.exceptions import VLLMClientError

        return ValueError, VLLMClientError
    return (ValueError,)


def prompt(request: Request, llm: Any) -> Any:
    given = _unsalted_prompt(request, llm)
    if request.cache_salt is None:
        return given
    return ({"prompt": given} if isinstance(given, str) else given) | {
        "cache_salt": request.cache_salt
    }


def _unsalted_prompt(request: Request, llm: Any) -> Any:
    if request.images:
        config = llm.llm_engine.model_config
        text = _processor(config.model, config.trust_remote_code).apply_chat_template(
            with_images(request.messages, request.images),
            tokenize=False,
            add_generation_prompt=True,
        )
        return {
            "prompt_token_ids": llm.get_tokenizer().encode(text, add_special_tokens=False),
            "multi_modal_data": {"image": [image.pixels() for image in request.images]},
        }
    if request.messages:
        tokenizer = llm.get_tokenizer()
        text = tokenizer.apply_chat_template(
            list(request.messages), tokenize=False, add_generation_prompt=True
        )
        return {"prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)}
    if request.encoder_prompt is not None:
        decoder = request.decoder_prompt
        return {
            "encoder_prompt": {"prompt_token_ids": list(request.encoder_prompt)},
            "decoder_prompt": None if decoder is None else {"prompt_token_ids": list(decoder)},
        }
    return request.text or {"prompt_token_ids": list(request.prompt)}


@functools.cache
def _processor(folder: str, trust_remote_code: bool) -> Any:
    """Only for its chat template. It is vLLM that turns images into tokens."""
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)


def adapter(request: Request, llm: Any) -> dict[str, Any]:
    """What `add_request` takes for the request's adapter."""
    if not request.adapter:
        return {}
    from vllm.lora.request import LoRARequest

    folder = adapters.folder_of(request.adapter, Path(llm.llm_engine.model_config.model))
    number = _adapter_numbers.setdefault(folder, len(_adapter_numbers) + 1)
    return {"lora_request": LoRARequest(f"adapter-{number}", number, str(folder))}


def sampling_params(request: Request) -> Any:
    from vllm import sampling_params as module

    arguments = request.sampling_params()
    if request.constraint:
        kind = request.constraint.for_vllm()
        if hasattr(module, "StructuredOutputsParams"):
            arguments["structured_outputs"] = module.StructuredOutputsParams(**kind)
        else:
            arguments["guided_decoding"] = module.GuidedDecodingParams(**kind)
    return module.SamplingParams(**arguments)
