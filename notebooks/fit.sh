#!/bin/bash
set -e
export OMP_NUM_THREADS=1
torchrun --standalone --nproc-per-node "${RANKS:-2}" fit.py settings.json
