# Stage 1 of 2: a reward model learns from pairs of reviews. `make chain` writes the pairs, and runs both stages.
algorithm:
  name: reward
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/reviews/pairs.jsonl
  eval: runs/reviews/held-out-pairs.jsonl
  chat_template: none
train:
  epochs: 2
  batch_size: 16
  learning_rate: 1e-3
  warmup_steps: 2
  schedule: linear
  rehearse: false  # a job this small needs no dry run
