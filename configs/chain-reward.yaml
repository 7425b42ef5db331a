# Stage 2 of 3: a reward model that starts from the SFT adapter.
algorithm:
  name: reward
model:
  path: runs/chain-sft/final
data:
  train: data/dpo_en_demo.json
  eval_size: 48
train:
  steps: 12
  batch_size: 8
  learning_rate: 3e-4
  warmup_steps: 2
  save_every: 10
