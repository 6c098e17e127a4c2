"""Turnlens trains tool-using agents with multi-turn GRPO and shows what the rewards are really teaching.

This is the only public Python package; `rollouts`, `trainer` and `webapp` are internal.
"""

__version__ = "0.1.0"
