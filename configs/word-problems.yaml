# GRPO teaches a small model to solve word problems. Only the final answer is rewarded.
algorithm:
  name: grpo
  group_size: 4
  average: token
  beta: 0
  reference: false  # a run this short needs no KL penalty, and is quicker without its pass
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: word-problems/problems.py:training_rows
  eval: word-problems/problems.py:held_out_rows
rewards:
  - builtin: math
rollout:
  max_new_tokens: 48
  temperature: 0.7
train:
  steps: 16
  batch_size: 8
  learning_rate: 5e-4
  schedule: linear
  rehearse: false  # a job this small needs no dry run
eval:
  temperature: 0
