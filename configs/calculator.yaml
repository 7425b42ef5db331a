# Stage 2 of 2, after `calculator-sft`: GRPO teaches the model to solve word problems with its calculator.
# Only the final answer is rewarded, so the model has to find out which numbers count, and which operation.
algorithm:
  name: grpo
  group_size: 6
  beta: 0
  reference: false  # a run this short needs no KL penalty, and is quicker without its pass
model:
  path: runs/calculator-sft/final
data:
  train: calculator/arithmetic.py:training_rows
  eval: calculator/arithmetic.py:held_out_rows
  chat_template: calculator/chat_template.jinja
rewards:
  - builtin: final_number
rollout:
  tools: calculator/arithmetic.py:calculator
  max_turns: 2  # a call, then the answer
  max_new_tokens: 72
train:
  steps: 12
  batch_size: 8
  learning_rate: 3e-4
  schedule: linear
  micro_batch_tokens: 512  # a step would fill little of a CPU's larger pass
  rehearse: false  # a job this small needs no dry run
eval:
  temperature: 0
