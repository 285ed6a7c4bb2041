# Notes its start in the folder $1, then waits there for a file that holds its exit code.
echo $$ >> "$1/starts"
echo "attempt $VRAMQ_ATTEMPT began"
while [ ! -e "$1/exit" ]; do sleep 0.05; done
echo "attempt $VRAMQ_ATTEMPT ended"
exit "$(cat "$1/exit")"
