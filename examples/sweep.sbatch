#!/bin/bash
#SBATCH --job-name=sweep
#SBATCH --gres=gpu:1
#SBATCH --time=10
#SBATCH --array=0-2
#SBATCH --output=logs/%x-%A_%a.out
#VRAMQ --vram=8G

rates=(1e-3 3e-4 1e-4)
python examples/train.py --epochs 3 --lr "${rates[$SLURM_ARRAY_TASK_ID]}"
