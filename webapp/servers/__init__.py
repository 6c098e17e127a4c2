"""vLLM servers that the operator has registered, so that a config can name one."""
