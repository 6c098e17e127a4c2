"""Says why training stopped, and what to change."""

import errno
import os

DISK_FULL = "The disk is full. Earlier checkpoints are whole: make room, and resume."
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Diverged(Exception):
    """A number that must be finite is not."""


class SamplerFailed(Exception):
    """A vLLM server cannot be used."""


def describe(error: Exception) -> str:
    text = str(error).strip()
    if isinstance(error, Diverged):
        return f"Training diverged: {text}. Lower optimizer.learning_rate, or the reward weights."
    if isinstance(error, SamplerFailed):
        return f"Sampling with vLLM failed: {text}."
    if isinstance(error, MemoryError) or any(phrase in text.lower() for phrase in _OUT_OF_MEMORY):
        return (
            "The trainer ran out of memory. Lower optimizer.micro_batch_tokens or "
            f"sampling.parallel_episodes, or use a smaller model. {text[:300]}"
        ).strip()
    if getattr(error, "errno", None) in _NO_ROOM or any(os.strerror(code) in text for code in _NO_ROOM):
        return DISK_FULL
    return f"{type(error).__name__}: {text[:1000]}"
