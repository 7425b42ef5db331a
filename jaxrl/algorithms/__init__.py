"""The algorithms. Each is one file: its settings, a `collect` in NumPy, and a loss that runs inside any engine."""

# The table of algorithms. Importing one registers it.
from jaxrl.algorithms import distill, dpo, grpo, kto, online_dpo, orpo, ppo, reward, rloo, sft, simpo, xpo  # noqa: F401
