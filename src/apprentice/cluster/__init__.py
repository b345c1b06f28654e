"""Beyond one process: Ray, FSDP2 and vLLM."""
