#!/bin/sh
# Prepare, sweep, then report: sh examples/pipeline.sh
set -eu
cd "$(dirname "$0")"
group="pipeline-$$"

prepare=$(submit --parsable --gpus 0 -- echo "the data is ready")
submit --after "$prepare" --group "$group" --file sweep.csv -- python train.py --lr '{lr}' --epochs 5
submit --after-any "$group" --gpus 0 --follow -- vramq results "$group"
