#!/bin/bash
# Install llama.cpp from conda-forge and make F16, Q8_0 and Q4_0 files of SmolLM2-Instruct.
# usage: llamacpp.sh DIR [SIZE...]   (sizes: 135M 360M 1.7B; default 135M)
#   ->  DIR/bin/llama-server, DIR/models/smollm2-SIZE-{f16,q8_0,q4_0}.gguf
set -euo pipefail
HERE=$(dirname "$(realpath "$0")"); D=$(realpath -m "$1"); shift
[ $# -gt 0 ] || set -- 135M
[ -x "$D/bin/llama-server" ] || command -v micromamba >/dev/null || { echo "llama.cpp comes from conda-forge: install micromamba first" >&2; exit 2; }
[ -x "$D/bin/llama-server" ] || micromamba create -q -y -p "$D" -c conda-forge 'llama.cpp=9222=cpu*'
if [ ! -f "$D/convert/ready" ]; then
  python3 -m venv "$D/convert"
  "$D/convert/bin/pip" -q install --constraint "$HERE/../constraints.txt" gguf safetensors huggingface_hub ml_dtypes 2>"$D/convert/pip.log"
  touch "$D/convert/ready"
fi
mkdir -p "$D/models"
for size; do
  stem=$D/models/smollm2-$size
  [ -f "$stem-q4_0.gguf" ] && continue
  "$D/convert/bin/python" "$HERE/to_gguf.py" "HuggingFaceTB/SmolLM2-$size-Instruct" "$stem-f16.gguf"
  for type in q8_0 q4_0; do "$D/bin/llama-quantize" "$stem-f16.gguf" "$stem-$type.gguf" $type >/dev/null 2>&1; done
done
