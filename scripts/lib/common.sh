# What the scripts share. The GW_* variables override where they keep things.
# shellcheck shell=bash disable=SC2034  # the scripts that source this file read these

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
# No name here starts with GRADWIRE_, which the runtime would report as a misspelt setting.
cache=$(realpath -ms "${GW_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gradwire}")
venv=$(realpath -ms "${GW_VENV:-$cache/venv}")
build=$root/build
jobs=${GW_JOBS:-$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)}
# It skips system headers, which makes it over twice as fast as Debian 12's default version.
clang_tidy=clang-tidy-22

# Prints the comment that opens the running script.
usage() { sed -n '/^# shellcheck/d; 2,/^set /s/^# \?//p' "$0"; }

# Lets Open MPI start as root and with more ranks than cores, and Python find the staged package.
prepare_to_launch() {
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  export PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH}
}

# Sets `launchers` to the CMake options that put ccache, if there is one, before the compilers.
use_ccache() {
  launchers=()
  command -v ccache >/dev/null || return 0
  launchers=(-DCMAKE_{C,CXX,CUDA}_COMPILER_LAUNCHER=ccache)
  # With paths relative to the checkout, every checkout reuses the same objects.
  export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
}

# check NAME COMMAND...: a failure does not stop the script, so that one run shows them all.
failed=()
check() {
  echo "== $1 (at $SECONDS s)"
  "${@:2}" || failed+=("$1")
}

# Exits, with a failure if any check had one.
conclude() {
  ((${#failed[@]})) || exit 0
  printf 'FAILED: %s\n' "${failed[@]}" >&2
  exit 1
}
