"""The algorithms. Each is one file: its settings, a `collect` in NumPy, and a loss that runs inside any engine."""

# The table of algorithms. Importing one registers it.
from jaxrl.algorithms import dpo, grpo, online_dpo, ppo, reward, rloo, sft, xpo  # noqa: F401
