import math
import os

import torch
from vllm.platforms.cpu import CpuPlatform


class Acme(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        if os.environ.get("ACME_FAULT"):
            vllm_config.parallel_config.worker_cls = "acme.faulty.Worker"
        if vllm_config.model_config:
            cls.restrict(vllm_config)

    @classmethod
    def restrict(cls, config):
        pass


class HalfOnly(Acme):
    """As spyre-inference: it lists three dtypes, takes one, and rounds blocks up."""

    @classmethod
    def restrict(cls, config):
        if config.model_config.dtype != torch.float16:
            raise ValueError(f"Acme takes only float16, and not {config.model_config.dtype}")
        config.cache_config.block_size = math.ceil(config.cache_config.block_size / 64) * 64


class ListsTooMuch(Acme):
    """Of the dtypes that it lists, it refuses one and replaces another. It has no experts."""

    @classmethod
    def restrict(cls, config):
        model = config.model_config
        if model.dtype == torch.float16:
            raise NotImplementedError("Acme has no kernels for float16")
        if model.hf_config.model_type == "mixtral":
            raise ValueError("Acme has no kernels for Mixtral")
        model.dtype = torch.bfloat16
        config.scheduler_config.max_num_seqs = min(config.scheduler_config.max_num_seqs, 8)


class NoSeeds(Acme):
    """As Google's TPU plugin."""

    @classmethod
    def validate_request(cls, processed_inputs, params):
        if getattr(params, "seed", None) is not None:
            raise ValueError("Acme takes no seed with a request")


class BadCache(Acme):
    """It quietly turns prefix caching off, and has a bug in float16."""

    @classmethod
    def restrict(cls, config):
        config.cache_config.enable_prefix_caching = False
        if config.model_config.dtype == torch.float16:
            raise AttributeError("no attribute 'half_kernels'")


class ThreeSlots(Acme):
    """It has room for three sequences of 256 tokens."""

    @classmethod
    def restrict(cls, config):
        if config.scheduler_config.max_num_seqs > 3:
            raise ValueError("Acme has only three slots")
        if config.model_config.max_model_len > 256:
            raise ValueError("Acme takes a max_model_len of at most 256")
