"""Seconds per step and peak memory, against TRL and against our own flat layout."""
