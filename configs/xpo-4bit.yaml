# XPO on a 4-bit Qwen2.5-14B, sharded over all devices. It is sized for eight GPUs.
# Give your own model.path, data.train and rewards.0.model.
algorithm: {name: xpo, labels: hard}
model:
  path: models/qwen2.5-14b
  quantization: nf4
  lora: {rank: 16, alpha: 16}
data:
  train: prompts.json
  raw_strings: true
  max_prompt_tokens: 512
rewards:
  - {model: models/reward-0.5b, quantization: nf4}
rollout: {max_new_tokens: 64, temperature: 0.9, missing_eos_penalty: 1}
train: {epochs: 1, batch_size: 16, learning_rate: 5e-6, warmup_steps: 0.1, seed: 42, save_every: 100, keep_checkpoints: 5}
mesh: {data: 1}
