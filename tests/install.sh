#!/usr/bin/env bash
# Installs the committed code from a wheel and from a git URL, each into a fresh environment outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

try() (
  mkdir "$1" && cd "$1"
  "$2" -m venv env
  if [ "$1" = wheel ]; then
    git clone --quiet "$root" source
    env/bin/pip wheel --quiet --no-deps --wheel-dir . ./source
    rm -rf source
    package=$(echo ./jaxrl-*.whl)
  else
    package="git+file://$root"
  fi
  env/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$package"
  env/bin/python -m jaxrl.launch quickstart train.steps=1 train.batch_size=2 rollout.max_new_tokens=4 data.eval=null
  env/bin/python -m converters to-hf runs/quickstart merged --merge
  env/bin/jaxrl convert inspect merged
  test -s merged/model.safetensors && test -s runs/quickstart/report.html
)

# constraints.txt pins another JAX from Python 3.12 on.
try wheel "${PYTHON:-python3}"
try git "${NEWER_PYTHON:-${PYTHON:-python3}}"
