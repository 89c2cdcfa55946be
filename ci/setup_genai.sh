#!/usr/bin/env bash
# Adds to .venv the build of onnxruntime-genai that suits the machine. Its dependencies would replace ONNX Runtime.
set -euo pipefail
cd "$(dirname "$0")/.."

install() { .venv/bin/pip install --quiet --disable-pip-version-check "$@"; }

if [[ $(nvidia-smi 2>/dev/null) == *"CUDA Version: 13."* ]]; then
  install --no-deps onnxruntime-genai-cuda==0.18.0
  install 'nvidia-cublas>=13,<14' 'nvidia-cuda-runtime>=13,<14' 'nvidia-cufft>=12,<13' 'nvidia-curand>=10.4,<11'
else
  install --no-deps onnxruntime-genai==0.18.0
fi
