# Stage 2 of 2, the other way: XPO, with as many completions in a step as `reviews-ppo` has.
algorithm:
  name: xpo
  beta: 0.05
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: reviews/openings.py:training_rows
  eval: reviews/openings.py:held_out_rows
  chat_template: none
rewards:
  - model: runs/reviews-reward/final
rollout:
  max_new_tokens: 16
train:
  steps: 16
  batch_size: 16
  learning_rate: 5e-4
  schedule: linear
  eval_every: 4
  rehearse: false  # a job this small needs no dry run
