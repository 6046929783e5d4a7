# Where the scripts keep things. Each variable can be set from outside.
# shellcheck shell=bash disable=SC2034  # the scripts that source this file read these

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
# No name here starts with GRADWIRE_, which the runtime would report as a misspelt setting.
cache=${GW_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gradwire}
venv=${GW_VENV:-$cache/venv}
build=$(realpath -m "${GW_BUILD:-$root/build}")
cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
jobs=${GW_JOBS:-$cores}
