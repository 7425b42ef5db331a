# Stage 3 of 3: PPO. The policy, the reference, the critic and the reward are four adapters on one base.
algorithm:
  name: ppo
  critic: separate
  critic_from: runs/chain-reward/final
  epochs: 1
  minibatches: 2
model:
  path: runs/chain-sft/final
data:
  train: data/alpaca_en_demo.json
  eval_size: 64
rewards:
  - model: runs/chain-reward/final
rollout:
  max_new_tokens: 48
  temperature: 0.7
train:
  steps: 8
  batch_size: 16
  learning_rate: 3e-4
  schedule: linear
  save_every: 4
