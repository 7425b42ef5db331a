# XPO teaches a small, wordy model to answer in about twelve words. It takes a few minutes on two CPU cores.
# The prompts are model-written.
algorithm:
  name: xpo
  beta: 0.1
  labels: hard
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo/train.jsonl
  eval: demo/eval.jsonl
rewards:
  - function: demo/reward.py:about_twelve_words
rollout:
  max_new_tokens: 40
  temperature: 0.7
  missing_eos_penalty: 0.5
train:
  steps: 20
  batch_size: 16
  learning_rate: 5e-4
  schedule: linear
  save_every: 5
