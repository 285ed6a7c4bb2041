# Makes any bash in a --snapshot job run its script from the snapshot. Bash reads this first, with
# $0 and the arguments already set.
if [ -n "${VRAMQ_BASH_ENV-}" ]; then . "$VRAMQ_BASH_ENV"; fi
if [[ $- != *c* ]]; then
  _vramq_script=$(realpath -m -- "$0")
  _vramq_copy=${VRAMQ_SNAPSHOT-}${_vramq_script#"${VRAMQ_ROOT-}"}
  if [[ $_vramq_script == "${VRAMQ_ROOT-}"/* && -f $_vramq_copy ]]; then
    . "$_vramq_copy"
    exit
  fi
fi
