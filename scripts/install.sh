#!/usr/bin/env bash
# Makes a virtual environment with a matched stack and this checkout in it.
# Usage: scripts/install.sh FOLDER TORCH FBGEMM TORCHREC
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1 torch=$2 fbgemm=$3 torchrec=$4

"${PYTHON:-python3}" -m venv "$folder"
pip=("$folder/bin/python" -m pip install --quiet --disable-pip-version-check)

if nvidia-smi -L >/dev/null 2>&1; then
  "${pip[@]}" "torch==$torch" "fbgemm-gpu==$fbgemm"
else
  # PyPI's torch for Linux is the CUDA build, several GB larger. Take it only if no CPU build is within reach.
  "${pip[@]}" --dry-run --no-deps "torch==$torch+cpu" >/dev/null 2>&1 && torch="$torch+cpu" ||
    "${pip[@]}" --no-deps --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu "torch==$torch" \
      >/dev/null 2>&1 || true
  "${pip[@]}" "torch==$torch" "fbgemm-gpu-cpu==$fbgemm"
fi
# TorchRec asks for FBGEMM's CUDA build by name, so its other requirements are listed here instead.
"${pip[@]}" --no-warn-conflicts "torch==$torch" tensordict torchmetrics tqdm pyre-extensions iopath --editable ".[dev]"
"${pip[@]}" --no-deps "torchrec==$torchrec"
