# Each case runs in bash, in an empty folder, on an idle node with four cores and two cards.
# Only its stdout is compared. The lines above the first case go before every case.

# Writes job.sh from the given lines.
script() { printf '%s\n' '#!/bin/bash' "$@" > job.sh; }
# These two submit job.sh with the given flags, and set $id. `batch` also waits and prints `out`.
queue() { id=$(sbatch --parsable "$@" job.sh) || echo refused; }
batch() {
    id=$(sbatch --parsable --wait -o out "$@" job.sh) || echo "sbatch exited with $?"
    cat out && rm out
}
# Waits for a condition, and says so if it never holds.
await() {
    local end=$((SECONDS + 20))
    until eval "$1"; do
        ((SECONDS < end)) || { echo "never true: $1"; return 1; }
        sleep 0.1
    done
}
# Slurm's accounts lag behind its queue, and call a job "allocation" until they learn its name.
accounted() {
    await '[[ ! $(sacct -nP -j $id -o JobName,End) =~ ^$|allocation|Unknown ]]'
}
no_id() { sed -E "s/(^ *|JobId=|job-|slurm-)$id([^0-9]|$)/\1ID\2/"; }
# The padding of a row depends on the length of the id and of the user's name.
rows() { no_id | sed -E '/^ *ID\b|^ *ID_/ { s/ +/ /g; s/^ //; s/ 0:[0-5][0-9] / 0:SS /; }'; }
# Prints the given keys of scontrol's output.
pick() { tr -s ' ' '\n' | grep -E "^($(IFS='|'; echo "$*"))=" | sort; }
keys() { grep -oE '(^| )[A-Z][A-Za-z_/:]*=' | tr -d ' =' | sort -u | xargs; }
# These are lines for scripts.
CARDS='sh -c '\''echo "task $SLURM_PROCID: ${CUDA_VISIBLE_DEVICES:-none}"'\'
JOB_CARDS='echo "job: ${CUDA_VISIBLE_DEVICES:-none}"'
GATE='touch started$SLURM_ARRAY_TASK_ID; until [ -e gate ]; do sleep 0.1; done'
cat > show <<'END'
#!/bin/bash
for name; do echo "$name=$(printenv SLURM_$name || echo unset)"; done
END
chmod +x show

### cards-by-gres
script "$JOB_CARDS" "srun $CARDS | sort" "srun -n1 --gres=gpu:1 $CARDS" "srun -n1 --gres=none $CARDS"
batch -n2 --gres=gpu:2

### cards-by-gpus
script "$JOB_CARDS" './show GPUS GPUS_ON_NODE JOB_GPUS' "srun $CARDS | sort" \
    "srun --gpus-per-task=1 $CARDS | sort"
batch -n2 --gpus=2

### cards-per-task
script "$JOB_CARDS" './show GPUS_PER_TASK GPUS_ON_NODE' "srun $CARDS | sort"
batch -n2 --gpus-per-task=1

### tasks-per-card-alone
script "$JOB_CARDS" './show NTASKS NTASKS_PER_GPU' "srun $CARDS | sort"
batch -n2 --ntasks-per-gpu=1

### tasks-per-card-with-gpus
script "$JOB_CARDS" './show NTASKS' "srun $CARDS | sort"
batch -n2 --gpus=2 --ntasks-per-gpu=1

### tasks-per-card-set-the-number-of-tasks
script "$JOB_CARDS" './show NTASKS' "srun $CARDS | sort"
batch --gpus=2 --ntasks-per-gpu=2

### tasks-per-card-in-a-step
script "srun -n2 --ntasks-per-gpu=1 $CARDS | sort" "srun -n4 --ntasks-per-gpu=2 $CARDS | sort"
batch -n4 --gres=gpu:2

### variables-of-a-plain-script
script "$JOB_CARDS" './show JOB_NAME JOB_PARTITION JOB_NODELIST NODELIST JOB_NUM_NODES NNODES' \
    './show NTASKS NPROCS CPUS_PER_TASK CPUS_ON_NODE JOB_CPUS_PER_NODE TASKS_PER_NODE' \
    './show PROCID LOCALID NODEID GTIDS STEP_ID SUBMIT_DIR JOB_USER CLUSTER_NAME' \
    './show ARRAY_TASK_ID GPUS_ON_NODE RESTART_COUNT' 'echo $SLURMD_NODENAME $ENVIRONMENT' \
    '[ $SLURM_JOB_ID = $SLURM_JOBID ] && echo one id'
batch

### variables-of-a-script-with-flags
script './show JOB_NAME JOB_ACCOUNT NTASKS NPROCS NTASKS_PER_NODE CPUS_PER_TASK CPUS_ON_NODE' \
    './show JOB_CPUS_PER_NODE TASKS_PER_NODE MEM_PER_NODE MEM_PER_CPU GPUS_PER_NODE'
batch -J train -A physics -N1 --ntasks-per-node=2 -c2 --mem=1G --gpus-per-node=2

### variables-of-tasks
script 'srun -l ./show PROCID LOCALID NODEID GTIDS NTASKS STEP_ID STEPID STEP_NUM_TASKS \
    STEP_NUM_NODES STEP_NODELIST STEP_TASKS_PER_NODE STEP_GPUS GPUS_ON_NODE | sort -s -k1,1' \
    'srun -n1 ./show STEP_ID NTASKS TASKS_PER_NODE'
batch -n2 --gres=gpu:2

### variables-of-time
script 'if [ "$SLURM_JOB_END_TIME" ]; then' \
    'echo $(((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME + 30) / 60)) minutes; else echo unset; fi'
batch -t 10

### variables-that-are-exported
greet() { echo hello; }
export -f greet
export KEPT=1
script 'echo "${KEPT-unset} ${ADDED-unset}"' 'greet 2>/dev/null || echo no function'
batch --export=ALL,ADDED=2
batch --export=ADDED=2

### flags-beat-variables-which-beat-directives
script '#SBATCH -J directive --ntasks=2 # -c2' '#SBATCH -A directive' '' \
    './show JOB_NAME JOB_ACCOUNT NTASKS CPUS_PER_TASK' '#SBATCH -n3'
SBATCH_JOB_NAME=variable SBATCH_ACCOUNT=physics batch -J flag

### pbs-lines
script '#PBS -N legacy' '#PBS -l walltime=01:30:00' true
queue --hold
[ "$id" ] && squeue -h -j $id -o '%j %l'
queue --hold --ignore-pbs
[ "$id" ] && squeue -h -j $id -o '%j %l'

### files-by-default
script 'echo to stdout; echo to stderr >&2; echo "$# arguments: $*"'
sbatch --wait job.sh one 'two words' > said
id=$(grep -oE '[0-9]+' said)
sed "s/$id/ID/" said
grep -H '' slurm-* | no_id

### files-by-pattern
script 'echo to stdout; echo to stderr >&2' \
    "srun -o 'o.%s.%t.%2t.%n.%N' -e 'o.job-%J' sh -c 'echo task \$SLURM_PROCID'"
queue --wait -n2 -J name -o 'o.%x.job-%j.%N.%%' -e 'o.%u.err'
ls o.* | no_id | sed "s/\.$(id -un)\./.ME./" | sort
cat o.name.* o.*.err o.0.*.lab

### files-are-appended-to-or-truncated
mkdir work
echo old | tee work/kept > work/lost
echo input > work/in
script 'pwd; cat'
queue --wait -D work -i in -o kept --open-mode=append
queue --wait -o work/lost
grep '' work/kept work/lost

### stdin-of-tasks
script 'echo all | srun -l cat | sort' 'echo one | srun -l -i0 cat' \
    'echo file > in; srun -l -i in cat | sort' 'echo lost | srun -i none cat'
batch -n2

### stdin-of-tasks-outside-a-job
printf 'a\nb\n' | srun -n2 -l cat | sort

### exit-code-of-a-script
script 'exit 3'
batch
accounted
sacct -nP -j $id -o JobID,State,ExitCode | no_id

### exit-code-after-a-kill
script 'kill -KILL $$'
batch
accounted
sacct -nPX -j $id -o State,ExitCode

### exit-code-after-scancel
script 'echo $SLURM_JOB_ID > id; exec sleep 60'
sbatch --quiet --wait job.sh &
await '[ -s id ]'
scancel ${id:=$(cat id)}
wait $!
echo "sbatch exited with $?"
accounted
sacct -nP -j $id -o JobID,State,ExitCode | sed "s/by $UID/by UID/" | no_id

### exit-code-of-an-array
script 'exit $SLURM_ARRAY_TASK_ID'
batch --array=0,5,2

### exit-codes-of-srun
srun -n2 sh -c 'exit $((SLURM_PROCID + 3))'; echo "highest: $?"
script 'exec 2>/dev/null' 'srun sh -c "kill -TERM \$\$"; echo "killed: $?"' \
    'srun ./missing; echo "missing: $?"'
batch

### salloc-runs-a-command
script './show NTASKS JOB_NUM_NODES JOB_NODELIST SUBMIT_DIR' "srun $CARDS | sort" 'exit 3'
salloc -n2 --gres=gpu:2 bash job.sh
echo "salloc exited with $?"

### refusals
script true
for flag in --time=soon --array=3-1 --dependency=sometime:1 --gres=gpu:3 --no-such-flag; do
    sbatch --quiet $flag job.sh && echo "$flag is accepted" || echo "$flag is refused"
done

### time-limits
script true
for time in 90 1:30 1:02:03 1- 1-2 1-2:03 0; do queue --hold -J $time --time=$time; done
squeue -h -S i -o '%j %l'

### dependency-after
script "$GATE"
queue --hold
first=$id
script 'touch second'
queue -d after:$first
squeue -h -j $id -o '%T %E' | sed "s/:$first/:FIRST/"
scontrol release $first
await '[ -e second -a -e started ]'
squeue -h -j $first -o %T

### dependency-on-an-unknown-job
script true
queue --hold -d afterok:999999
[ "$id" ] && echo accepted

### dependency-on-a-failure
script "$GATE" 'exit 1'
queue
first=$id
script 'touch $SLURM_JOB_NAME.ran'
queue -J notok -d afternotok:$first
queue -J ok -d afterok:$first
touch gate
await '[ -e notok.ran ]'
await '[ "$(squeue -h -j $id -o %r)" != Dependency ]'
squeue -h -j $id -o '%T %r %E' | sed "s/:$first/:FIRST/"
ls *.ran

### dependency-singleton-with-an-array
# Each task waits a while for the other to start.
script 'echo start >> log' 'for _ in {1..25}; do [ $(wc -l < log) -gt 1 ] || sleep 0.1; done' \
    'echo end >> log'
batch -J alone -d singleton --array=1-2
cat log

### dependency-singleton-behind-a-namesake
script "$GATE"
queue -J alone
await '[ -e started ]'
script 'echo start >> log' 'for _ in {1..25}; do [ $(wc -l < log) -gt 1 ] || sleep 0.1; done' \
    'echo end >> log'
queue -J alone -d singleton --array=1-2
await '[ "$(squeue -h -t PD -o %r)" != None ]'
squeue -h -t PD -o '%i %r %E' | no_id | sed -E 's/:[0-9]+/:FIRST/'
touch gate
await '[ "$(grep -sc end log)" = 2 ]'
cat log

### array-variables-and-files
script './show ARRAY_TASK_{ID,COUNT,MIN,MAX,STEP} | xargs' 'echo $SLURM_ARRAY_JOB_ID > id'
queue --wait --array=1-5:4
[ $(cat id) = $id ] && echo the id of the array
grep '' slurm-* | no_id

### array-throttle
script "$GATE"
queue --array=0-3%1
await '[ -e started0 ]'
await '[ "$(squeue -h -t PD -o %r)" != None ]'
squeue -h -S t,i -o '%i %t %r' | no_id
scontrol update JobId=$id ArrayTaskThrottle=2
await '[ -e started1 ]'
squeue -h -S t,i -o '%i %t %K' | no_id

### exclusive-job
# Inside a job, vramq counts the real cores, so their number depends on the machine.
script '((SLURM_CPUS_ON_NODE > 1)) && echo several cores > shown' './show NTASKS >> shown' \
    "$JOB_CARDS >> shown" "$GATE"
queue --exclusive --gres=gpu:1
await '[ -e started ]'
script 'ls gate > second'
queue
sleep 1
squeue -h -j $id -o %T
touch gate
await '[ -s second ]'
cat shown second

### input-variables-of-srun
script 'SRUN_CPUS_PER_TASK=2 srun -n1 ./show CPUS_PER_TASK' 'SLURM_LABELIO=1 srun -n1 echo label' \
    'SLURM_NTASKS=3 srun echo three' 'SLURM_STDOUTMODE=file srun -n1 echo filed; grep -H "" file' \
    'LOST=1 SLURM_EXPORT_ENV=NONE srun -n1 /bin/sh -c "echo \${LOST-unset}"'
batch -n4

### srun-with-wait-and-jobid
script 'srun --wait=60 --jobid $SLURM_JOB_ID echo ran' \
    'srun --wait=1 sh -c "[ \$SLURM_PROCID = 0 ] || exec sleep 30" 2>/dev/null; echo "cut: $?"'
batch -n2

### srun-joins-a-job-from-outside
script "$GATE"
queue -J host --gres=gpu:2
await '[ -e started ]'
srun --jobid $id --overlap sh -c 'echo $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES' > shown || echo refused
no_id < shown

### scontrol-show-job
script 'scontrol show job $SLURM_JOB_ID'
batch -J shown -n2 -c2 -t 5 --mem=1G --comment=note --gres=gpu:1 > shown
pick JobId JobName JobState Reason Dependency Restarts BatchFlag ExitCode TimeLimit Partition \
    NodeList BatchHost NumNodes NumCPUs NumTasks CPUs/Task MinMemoryNode Command WorkDir Comment \
    StdIn StdOut StdErr TresPerNode < shown | no_id

### scontrol-show-job-command
mkdir bin
script true
mv job.sh bin
for words in 'bin/job.sh one two' ./bin/job.sh '--wrap true'; do
    scontrol show job $(sbatch --parsable --hold $words) | grep -o 'Command=.*'
done

### scontrol-show-node
scontrol show node lab > shown
pick NodeName CPUAlloc CPUTot RealMemory AllocMem State Partitions CfgTRES AllocTRES < shown
keys < shown
scontrol show nodes -o | wc -l

### scontrol-show-partition
scontrol show partition > shown
pick PartitionName Default MaxTime DefaultTime Nodes State TotalCPUs TotalNodes < shown
keys < shown

### scontrol-show-hostnames
scontrol show hostnames 'a[08-10],b,c[1,3]x[1-2]' | xargs

### squeue-of-a-running-job
script "$GATE"
queue -J a-long-name -t 5 -n2 --mem=1G --gres=gpu:1
await '[ -e started ]'
squeue | rows
squeue -l | rows
squeue -o '%i|%j|%T|%l|%D|%C|%m|%b|%N|%P|%r|%Z|%o|%S|%e' | no_id
squeue -O 'Name:12,StateCompact:4,NumCPUs:.5,NumTasks:.6,TimeLimit:.11,Partition:.10'

### squeue-of-a-held-array
script true
queue --hold --array=1-3,7%2
squeue | rows
squeue -r -h -o '%i %K %t' | no_id
squeue --start | rows

### squeue-knows-every-field
squeue -o %all

### sacct-of-a-finished-job
script true
batch -J a-rather-long-name -A physics -t 5 -n2 --mem=1G --gres=gpu:1
accounted
sacct -j $id | rows
sacct -j $id -b -p | no_id
sacct -j $id -XP -o JobName,Timelimit,TimelimitRaw,NNodes,NCPUS,NodeList,ReqMem,User,WorkDir,Start,End
sacct -j $id -XP -o ReqTRES,AllocTRES
sacct -j $id -X -o JobName%-8,State%12,NCPUS

### sacct-of-steps
script 'srun -J first true' 'srun -J second false 2>/dev/null' true
batch -J stepped
accounted
sacct -nP -j $id -o JobID,JobName,State,ExitCode | no_id

### sacct-knows-every-field
sacct -l -P | head -1
sacct --helpformat | xargs -n1 | sort

### sinfo-by-partition
sinfo
sinfo -l
sinfo -s

### sinfo-by-node
sinfo -N
sinfo -N -l
sinfo -o '%P|%a|%l|%D|%t|%T|%N|%n|%c|%C|%m|%F'
sinfo -O 'NodeHost:10,StateLong:8,CPUsState:12,Memory:.8'
