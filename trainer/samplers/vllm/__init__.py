"""Sampling on vLLM servers, with token ids in and out."""
