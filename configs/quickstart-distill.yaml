# The quickstart's task, learnt from a larger model that grades each token of the small one's own completions.
algorithm:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  group_size: 2
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: quickstart/people.py:training_rows
  eval: quickstart/people.py:held_out_rows
  system: You extract data.
rewards:
  - function: quickstart/people.py:accuracy
    weight: 0  # it is logged, and not trained on
rollout:
  max_new_tokens: 36
train:
  steps: 12
  batch_size: 8
  learning_rate: 7e-4
  schedule: linear
  rehearse: false  # a job this small needs no dry run
