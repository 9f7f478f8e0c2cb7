"""Forward hooks in a worker, which keep the input and output of each model part for one request.

A part is the embedding, a norm, or a block of a layer such as its attention or its MLP. The engine
calls `begin` and `save` through `collective_rpc`. With tensor parallelism a part's result has been
reduced by the time that it returns, so the first rank sees all of it.
"""

import functools
import sys
from typing import Any

import torch

from vllm_spyre_tests._models.parts import ModelPart, parts_of, states_in

_MAX_BYTES = 2 * 2**30


def begin(worker: Any, request: str) -> None:
    """Start to capture the request with this id, and run the model uncompiled from now on.

    A compiled graph would call no hook.
    """
    runner = worker.model_runner
    # torch-spyre runs even an eager operation by compiling it, so it would call itself forever.
    if "torch_spyre" not in sys.modules:
        torch.compiler.set_stance("force_eager")
    for module in runner.model.modules():
        if hasattr(module, "do_not_compile"):  # vLLM's own wrapper ignores torch's stance
            module.do_not_compile = True
    if worker.rank == 0:
        worker.kit_capture = _Capture(runner, request)


def save(worker: Any, path: str) -> None:
    if capture := getattr(worker, "kit_capture", None):
        torch.save({"passes": capture.passes, "obstacle": capture.obstacle}, path)


class _Capture:
    """The forward passes of the steps that schedule the request. The embedding begins each pass."""

    def __init__(self, runner: Any, request: str) -> None:
        self.passes: list[dict[str, Any]] = []
        self._request, self._bytes, self._hidden_size = request, 0, 0
        self._spans: list[tuple[int, int]] = []
        self._pass: dict[str, Any] | None = None
        self._input: Any = None
        parts = parts_of(runner.model)
        self.obstacle = (
            "" if parts else "the engine's model has no embedding beside a list of layers"
        )
        """This says why nothing can be captured, and is otherwise empty."""
        for part in parts:
            before, after = (functools.partial(hook, part) for hook in (self._before, self._after))
            part.module.register_forward_pre_hook(before, with_kwargs=True)
            part.module.register_forward_hook(after, with_kwargs=True)
        runner.execute_model = functools.partial(self._step, runner.execute_model)

    def _step(self, execute: Any, scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
        """Note which of the request's positions this step computes, and then run the step."""
        cached = scheduler_output.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        starts |= {r.req_id: r.num_computed_tokens for r in scheduler_output.scheduled_new_reqs}
        self._spans = [
            (starts[name], starts[name] + count)
            for name, count in scheduler_output.num_scheduled_tokens.items()
            if self._request in name and name in starts
        ]
        self._pass = None
        return execute(scheduler_output, *arguments, **options)

    def _before(self, part: ModelPart, _: Any, args: Any, kwargs: Any) -> None:
        inputs = [*args, *kwargs.values()]
        if part.kind == "embedding" and self._spans and not self.obstacle:
            ids = inputs[0].flatten().tolist()
            self._pass = {"spans": self._spans, "ids": ids, "calls": []}
            self.passes.append(self._pass)
        if self._pass is None:
            return
        states = [self._rows(state) for state in states_in(inputs, self._hidden_size)]
        # vLLM's norms add the residual themselves.
        self._input = sum(states) if states and part.kind == "norm" else next(iter(states), None)
        positions = kwargs.get("positions", kwargs.get("position_ids", next(iter(args), None)))
        if (
            part.layer is not None
            and isinstance(positions, torch.Tensor)
            and not positions.is_floating_point()
            and positions.numel() == len(self._pass["ids"])
        ):
            self._pass["positions"] = positions.flatten().tolist()
        mask = kwargs.get("mask", kwargs.get("attention_mask"))
        if isinstance(mask, torch.Tensor) and mask.shape[:-1].numel() == len(self._pass["ids"]):
            visible = mask.cpu() > -1e4 if mask.is_floating_point() else mask.cpu().bool()
            # This is the number of tokens that each token may attend to.
            self._pass["keys"] = visible.sum(-1).flatten().tolist()

    def _after(self, part: ModelPart, _: Any, args: Any, kwargs: Any, result: Any) -> None:
        if self._pass is None:
            return
        if part.kind == "embedding":
            self._hidden_size = result.shape[-1]
        # Some modules return nothing, and write into the last of their two or more hidden states.
        states = (
            states_in(result, self._hidden_size)
            or states_in([*args, *kwargs.values()], self._hidden_size)[1:][-1:]
        )
        output = self._rows(states[0]) if states else None
        self._pass["calls"].append((part.signature, self._input, output))
        if self._bytes > _MAX_BYTES:
            self.passes, self._pass = [], None
            self.obstacle = f"its hidden states take more than {_MAX_BYTES >> 30} GiB"

    def _rows(self, state: Any) -> Any:
        """Copy a hidden state to the CPU as float32, with one row for each token."""
        self._bytes += 4 * state.numel()
        return state.detach().to("cpu", copy=True).float().reshape(-1, self._hidden_size)
