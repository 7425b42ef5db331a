"""The second sampler: vLLM servers, over HTTP."""
