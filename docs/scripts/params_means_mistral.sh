#!/bin/sh
# `params-means-mistral`. sendnn-inference 2.6.3. The server takes a model with a `params.json` at its
# top for a Mistral, although some Llamas have one too. It then finds no tokenizer. `LLM` loads the
# same folder.
SENDNN_INFERENCE_DYNAMO_BACKEND=eager VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 \
  vllm serve layout-stray_params-r1/model --host 127.0.0.1 --max-model-len 256
