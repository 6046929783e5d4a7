# Carries gradwire's libraries to a machine that has no network. Source it after common.sh.
# shellcheck shell=bash disable=SC2154  # the sourcing script sets root, build and venv

pack=$root/gpu-pack/libraries.tar.xz

packed_files() {
  local found
  found=$(dpkg-query --show --showformat='${db:Status-Status} ${binary:Package}\n' \
    'libopenmpi*' 'openmpi-*' 'libpmix2*' 'libfmt*' 'libspdlog*' 'libhwy*' 'libgtest-dev' \
    'libgmock-dev' 'nlohmann-json3-dev' 'zlib1g*' 'libboost1*-dev' 'libboost-program-options1*' \
    'libabsl*' |
    sed -n 's/^installed //p')
  # One host needs none of Open MPI's fabrics, whose own libraries would fill the pack. It does need
  # the mca_shmem components, which have nothing to do with OpenSHMEM.
  xargs dpkg-query --listfiles <<<"$found" |
    grep -Ev '/share/(doc|man|lintian)/|fortran|java|oshmem|mpi_(usempi|mpifh)|libmpi\.a|/cmake/boost_python' |
    grep -Ev 'mca_.*(ofi|ucx|uct|psm|openib|usnic|verbs|_tm\.|romio)|mca_(atomic|memheap|scoll|spml|sshmem)_|/bin/(osh|shmem)'
}

make_pack() {
  local stage file
  stage=$(mktemp -d)
  packed_files | while IFS= read -r file; do
    if [[ -f $file && $file == /* ]]; then echo "$file"; fi
  done >"$stage/files"
  # What those need in turn, except for the C and C++ runtimes, which must be the machine's own.
  grep -E '/bin/|\.so' "$stage/files" | { xargs ldd 2>/dev/null || true; } |
    awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
    grep -Ev '/lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+)\.so' >"$stage/needed"
  sort -u "$stage/files" "$stage/needed" | sed 's|^/||' |
    tar --create --dereference --hard-dereference --directory / --files-from - |
    tar --extract --directory "$stage" --transform 's|^lib/|usr/lib/|'
  mkdir -p "$stage/python" "$(dirname "$pack")"
  cp -r "$("$venv/bin/python" -c 'import nanobind; print(*nanobind.__path__)')" "$stage/python"
  XZ_OPT=-2 tar --create --xz --file "$pack" --directory "$stage" usr etc python
  rm -r "$stage"
  du --human-readable "$pack"
}

# Unpacks it, and adds to the array `configure`.
use_pack() {
  local top=$build/libraries libraries
  if [[ ! $top/unpacked -nt $pack ]]; then
    mkdir -p "$top"
    tar --extract --file "$pack" --directory "$top"
    touch "$top/unpacked"
  fi
  libraries=$top/usr/lib/$(uname -m)-linux-gnu
  ln -sf orterun "$top/usr/bin/mpirun"
  export PATH=$top/usr/bin:$PATH PYTHONPATH=$top/python
  export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export OPAL_PREFIX=$top/usr OPAL_LIBDIR=$libraries/openmpi/lib OPAL_SYSCONFDIR=$top/etc/openmpi
  export PMIX_INSTALL_PREFIX=$libraries/pmix2 PMIX_PKGLIBDIR=$libraries/pmix2/lib/pmix
  export PMIX_MCA_mca_base_component_path=$PMIX_PKGLIBDIR
  export OMPI_MCA_mca_base_component_path=$OPAL_LIBDIR/openmpi3
  export OMPI_MCA_plm=isolated OMPI_MCA_btl=self,vader OMPI_MCA_pml=ob1
  configure+=(
    "-DCMAKE_PREFIX_PATH=$top/usr" -DMPI_SKIP_COMPILER_WRAPPER=ON -DMPI_SKIP_GUESSING=ON
    "-DMPI_CXX_HEADER_DIR=$libraries/openmpi/include"
    -DMPI_CXX_LIB_NAMES=mpi "-DMPI_mpi_LIBRARY=$libraries/libmpi.so.40"
  )
}

# Builds and runs from the pack in a mount namespace, where an overlay hides this machine's copies.
try_pack() {
  use_pack  # before the hiding, since tar needs some of those libraries
  export -f hide_packed_libraries
  # shellcheck disable=SC2016  # the inner shell expands them
  unshare --mount bash -euc 'hide_packed_libraries "$1" && exec "$0" build host' \
    "$root/scripts/gpu-check" "$build/libraries"
}

hide_packed_libraries() {
  local scratch=$1/hiding folder
  mkdir -p "$scratch" && mount -t tmpfs tmpfs "$scratch"
  for folder in usr etc; do
    mkdir "$scratch/$folder" "$scratch/$folder-work"
    mount -t overlay overlay "/$folder" \
      -o "lowerdir=/$folder,upperdir=$scratch/$folder,workdir=$scratch/$folder-work" || return
  done
  # What was left out of the pack goes too, or Open MPI would find it in its usual place.
  rm -rf /usr/lib/*/{openmpi,pmix2} /usr/share/openmpi /etc/openmpi
  (cd "$1" && find usr etc ! -type d -printf '/%p\0') | xargs -0 rm -f
}
