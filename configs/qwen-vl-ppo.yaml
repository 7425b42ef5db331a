# PPO with images on Qwen2.5-VL-7B, with a reward adapter that LLaMA-Factory trained. It is sized for four GPUs.
# Give your own data.train and rewards.0.adapter.
algorithm:
  name: ppo
  epochs: 4
  beta: 0.2
  target_kl: 6
  normalize_scores: true
  whiten_rewards: true
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  lora: {rank: 128, alpha: 256}
data:
  train: photo_grades
  dataset_info: data/dataset_info.json
  image_dir: data
  chat_template: qwen2_vl
  max_prompt_tokens: 2048
  max_image_pixels: 589824
rewards:
  - adapter: saves/reward
rollout: {max_new_tokens: 1024, temperature: 0.95, top_p: 0.9}
train: {epochs: 3, batch_size: 64, learning_rate: 5e-5, seed: 42, save_every: 1000}
