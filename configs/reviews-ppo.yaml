# Stage 2 of 2, after `reviews-reward`: PPO learns to write what that reward model likes, and sees no other reward.
algorithm:
  name: ppo
  epochs: 1
  minibatches: 2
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
  batch_size: 32
  learning_rate: 5e-4
  schedule: linear
  eval_every: 4
  rehearse: false  # a job this small needs no dry run
