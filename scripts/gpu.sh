#!/usr/bin/env bash
# Runs the CUDA tests, then the GPU benchmark. Installs nothing: it needs torch, Triton, pytest and a C++ compiler.
# Usage: [PYTHON=python3] scripts/gpu.sh [options of benchmarks/gpu.py]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
unset TRITON_INTERPRET

"$python" - <<'CHECK'
import importlib.util
import sys

if missing := [name for name in ("torch", "triton", "pytest") if not importlib.util.find_spec(name)]:
    sys.exit(f"{sys.executable} lacks {' and '.join(missing)}: pip install {' '.join(missing)}")
import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU. `make test` runs the same kernels in Triton's interpreter.")
CHECK

# Nearly all of the tests' time is compilation, so they run side by side where they can.
workers=()
if "$python" -c "import xdist" 2>/dev/null; then
  workers=(-n auto --maxprocesses 8)
fi
status=0
"$python" -m pytest tests/gpu -k cuda -q -rs --tb=short ${workers[@]+"${workers[@]}"} || status=$?
"$python" benchmarks/gpu.py "$@" || status=$?
if ((status)); then
  echo "The tests or the benchmark failed. Do not rely on any figure above." >&2
fi
exit $status
