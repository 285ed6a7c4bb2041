# The job of the soak: job.sh LEDGER GATE SECONDS EXIT_CODE [CHECKPOINT]
# The order of lines in one appended file says who ran when, with no clock.
ledger=$1 gate=$2 seconds=$3 code=$4 checkpoint=$5

note() {
    echo "$1 $VRAMQ_JOB_ID $VRAMQ_ATTEMPT ${VRAMQ_RANK:-0}" \
        "$VRAMQ_HOSTS $CUDA_VISIBLE_DEVICES $VRAMQ_VRAM_MB ${step:-0}" >> "$ledger"
}

# The first turn lasts until it is stopped, so that every resumable job is preempted.
take_turn() {
    step=0 last=1000000
    [ -e "$checkpoint" ] && read -r step < "$checkpoint" && last=$((step + 3))
    while [ -z "$stopped" ] && [ "$step" -lt "$last" ]; do
        step=$((step + 1))
        note step
        echo "$step" > "$checkpoint"
        sleep "$seconds"
    done
}

trap 'stopped=1' TERM
note start
until [ -e "$gate" ] || [ -n "$stopped" ]; do sleep 0.05; done
if [ -n "$checkpoint" ]; then take_turn; else sleep "$seconds"; fi
note end
[ -z "$stopped" ] || [ -n "$checkpoint" ] || code=143
exit "$code"
