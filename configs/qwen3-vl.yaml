# GRPO on Qwen3-VL-8B, on geometry problems with diagrams. It is sized for four GPUs of 80 GB.
# The data is on the hub, and needs `datasets`. The reward needs the `math` extra.
# The job has not run at this size, so the settings are a starting point.
algorithm:
  name: grpo
  group_size: 8
  average: token
  beta: 0.01
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 32, alpha: 32}
data:
  train: hiyouga/geometry3k
  eval: {path: hiyouga/geometry3k, split: validation}
  system: Reason step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 2048
  max_image_pixels: 1048576  # 1,024 tokens
rewards:
  - builtin: math
rollout: {max_new_tokens: 2048}
train: {epochs: 3, batch_size: 32, learning_rate: 1e-5, warmup_steps: 10, save_every: 20, eval_every: 20}
