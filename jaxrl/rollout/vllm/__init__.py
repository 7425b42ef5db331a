"""The sampler that asks vLLM servers, over HTTP alone."""
