# PPO on GLM-4-9B-Chat, going on from an SFT adapter. It is sized for eight Ascend 910B2.
# The id is ModelScope's: set USE_MODELSCOPE_HUB=1. Give your own data.train and adapters.
algorithm:
  name: ppo
  epochs: 4
  beta: 0.2
  target_kl: 6
  normalize_scores: true
model:
  path: ZhipuAI/glm-4-9b-chat
  adapter: saves/sft
  lora: {rank: 8, alpha: 16}
data:
  train: law_cases
  dataset_info: data/dataset_info.json
  chat_template: glm4
  max_prompt_tokens: 8192
rewards:
  - adapter: saves/reward
rollout: {max_new_tokens: 1024, temperature: 0.95, top_p: 0.9}
train: {epochs: 3, batch_size: 64, learning_rate: 5e-5, seed: 42, save_every: 100}
