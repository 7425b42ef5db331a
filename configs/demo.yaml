# PPO teaches a small model to do as it is asked, and answer in a few words. It takes minutes on two CPU cores.
# The prompts are model-written.
algorithm:
  name: ppo
  beta: 0.02
  epochs: 1
  minibatches: 2
  gae_lambda: 1
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo/train.jsonl
  eval: demo/eval.jsonl
rewards:
  - function: demo/reward.py:about_eight_words
rollout:
  max_new_tokens: 40
  temperature: 0.7
  missing_eos_penalty: 0.2
train:
  steps: 12
  batch_size: 16
  learning_rate: 7e-4
  schedule: linear
  save_every: 4
