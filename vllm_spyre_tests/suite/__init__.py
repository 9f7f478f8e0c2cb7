"""The conformance tests. They name capabilities, never backends.

A test runs a scenario, which is a list of requests with their timing, and gets a transcript of what
the engine did. `engine.verify` also judges every token against Hugging Face. `engine.baseline` runs
requests only to learn their answers and steps. A request's `phase` starts when all earlier phases
have ended, and `arrives_at` and `aborted_at` count engine steps.

Lengths come from `engine.shapes`: slots (`max_num_seqs`), context (`max_model_len`), chunk
(`max_num_batched_tokens`), block (`block_size`), pool (the KV cache's blocks) and volume (the limit
on a decode batch times its longest sequence).
"""
