# Continue the start of a review, and make it a glowing one. The classifier needs torch, with either engine.
# The prompts are model-written.
algorithm:
  name: grpo
  group_size: 4
  beta: 0.05
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sentiment/train.jsonl
  eval: sentiment/eval.jsonl
  chat_template: none
rewards:
  - model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
rollout:
  max_new_tokens: 16
train:
  steps: 24
  batch_size: 8
  learning_rate: 5e-4
  schedule: linear
  eval_every: 8
