# bash reads this after its profile, for a batch script that starts with `#!/bin/bash -l`.
PATH="$VRAMQ_SLURM_PATH:$PATH"
BASH_ENV="$VRAMQ_SLURM_BASH_ENV"
unset VRAMQ_SLURM_PATH VRAMQ_SLURM_BASH_ENV
if [ -f "$BASH_ENV" ]; then . "$BASH_ENV"; fi
