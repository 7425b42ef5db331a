# Stage 1 of 2: SFT shows a small model how to call a calculator. The recipe `calculator` comes next.
algorithm:
  name: sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: calculator/arithmetic.py:demonstrations
  chat_template: calculator/chat_template.jinja
train:
  steps: 12
  batch_size: 6
  learning_rate: 1e-3
  warmup_steps: 2
  schedule: linear
  rehearse: false  # a job this small needs no dry run
