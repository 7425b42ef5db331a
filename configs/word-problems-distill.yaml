# A small model learns from a larger one, which grades each token of the small one's own completions.
algorithm:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  group_size: 2
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: word-problems/problems.py:training_rows
  eval: word-problems/problems.py:held_out_rows
rewards:
  - builtin: math
    weight: 0  # it is logged, and not trained on
rollout:
  max_new_tokens: 48
train:
  steps: 16
  batch_size: 8
  learning_rate: 5e-4
  schedule: linear
  rehearse: false  # a job this small needs no dry run
