#!/bin/sh
# Starts vramq, runs sweep.py and shows it. Exits 0 when every trial has completed.
set -eu

# In MiB, or 0 without a card.
largest_card() {
    vramq gpus --json | python -c 'import json, sys
print(max((card["capacity_mb"] for card in json.load(sys.stdin) if not card["problem"]), default=0))'
}

vramq up
if [ "$(largest_card)" = 0 ]; then
    echo "There is no GPU here, so the demo simulates two cards. The jobs really run."
    vramq up --fake-gpus 2x24G
fi

ids=$(python "$(dirname "$0")/sweep.py" --card-mb "$(largest_card)")
echo "Queued twelve trials of mixed VRAM and priority."
# shellcheck disable=SC2086
vramq wait $ids
# On a terminal, `wait` has drawn the table already.
[ -t 2 ] || vramq ls

cat <<'END'

The sweep completed, and vramq is still up. To run a job of your own:

  . .venv/bin/activate
  submit --vram 8G -- python examples/train.py --lr 0.3
  vramq logs -f last

`vramq down` stops it.
END
