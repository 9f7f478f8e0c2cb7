"""Run a scenario on real vLLM and return a transcript. Only this part imports vLLM."""
