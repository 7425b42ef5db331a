# GRPO on grade-school maths, for one GPU. train.jsonl is in the repository openai/grade-school-math.
# It has been tried for a few steps with a smaller model only, so the settings are a starting point.
algorithm:
  name: grpo
  group_size: 8
  average: token
  beta: 0.01
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: train.jsonl
  eval_size: 256
rewards:
  - builtin: final_number
rollout:
  max_new_tokens: 512
train:
  epochs: 1
  batch_size: 16
  learning_rate: 2e-5
  warmup_steps: 10
