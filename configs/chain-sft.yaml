# Stage 1 of 3: SFT. `make chain DATA=LLaMA-Factory/data` runs them all, at a size that suits two CPU cores.
algorithm:
  name: sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/alpaca_en_demo.json
  eval_size: 64
train:
  steps: 24
  batch_size: 16
  learning_rate: 3e-4
  warmup_steps: 2
