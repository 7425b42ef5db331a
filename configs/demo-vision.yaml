# GRPO teaches a small vision model to say which colour and shape it sees.
algorithm:
  name: grpo
  group_size: 8
  beta: 0.01
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: demo-vision/shapes.py:training_rows
  eval: demo-vision/shapes.py:held_out_rows
  max_image_pixels: 262144  # one tile
rewards:
  - function: demo-vision/shapes.py:names_what_is_there
rollout:
  max_new_tokens: 12
train:
  steps: 12
  batch_size: 4
  learning_rate: 5e-4
  schedule: linear
  save_every: 4
