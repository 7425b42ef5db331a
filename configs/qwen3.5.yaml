# GRPO on Qwen3.5-9B, on competition maths. It is sized for four GPUs of 80 GB.
# The data is on the hub, and needs `datasets`. The job has not run at this size, so the settings are a starting point.
algorithm:
  name: grpo
  group_size: 8
  average: token
  beta: 0.01
model:
  path: Qwen/Qwen3.5-9B
  lora: {rank: 32, alpha: 32}
data:
  train: {path: open-r1/DAPO-Math-17k-Processed, subset: en}
  eval_size: 256
  system: Reason step by step, and put the final answer in \boxed{}.
  enable_thinking: false
  max_prompt_tokens: 2048
rewards:
  - {builtin: final_number, column: solution}
rollout: {max_new_tokens: 4096}
train: {epochs: 1, batch_size: 32, learning_rate: 1e-5, warmup_steps: 10, save_every: 20, eval_every: 20}
