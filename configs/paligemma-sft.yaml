# SFT of every weight of PaliGemma-3B's decoder, on text and images, with the vision encoder frozen.
# It is sized for eight GPUs.
# Run it in a LLaMA-Factory checkout, whose dataset_info.json has these sets. Two are on the hub, and need `datasets`.
algorithm: {name: sft}
model:
  path: google/paligemma-3b-mix-224
  lora: null
data:
  train: [identity, llava_1k_en, llava_1k_zh]
  dataset_info: data/dataset_info.json
  eval_size: 0.1
  chat_template: paligemma
  max_tokens: 1024
train: {epochs: 2, batch_size: 24, learning_rate: 3e-6, warmup_steps: 0.1, seed: 42, save_every: 500, eval_every: 500}
mesh: {data: 1}
