#!/usr/bin/env bash
# Runs gradwire-bench as a user would: cli_test.sh CASE PROGRAM FAULTY_ALLREDUCE
set -euo pipefail
# shellcheck source=scripts/lib/common.sh
source "$(dirname "$0")/../../scripts/lib/common.sh"
prepare_to_launch

program=$2 faulty_allreduce=$3 quick=(-n 1 -w 0)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

on() { echo mpirun -n "$1" --bind-to none --; }

# expect STATUS PATTERN LAUNCHER ARGUMENT...: the output must have a line that matches PATTERN.
expect() {
  local status=0 launcher
  read -ra launcher <<<"$3"
  if [[ $3 ]]; then launcher=("$root/scripts/lib/by-rank" "${launcher[@]}"); fi
  PATH=$root/scripts:$PATH timeout --foreground 120 "${launcher[@]}" "$program" "${@:4}" \
    >output 2>&1 || status=$?
  if ((status != $1)) || ! grep -Eq -- "$2" output; then
    echo "'$3 gradwire-bench ${*:4}' ended with $status; expected $1 and /$2/ in:"
    cat output
    exit 1
  fi
}

# holds CONDITION: a Python expression over `r`, the results in out.json.
holds() {
  python3 -c 'import json, sys
r = json.load(open("out.json"))["results"]
assert eval(sys.argv[1]), (sys.argv[1], r)' "$1"
}

collectives() {
  expect 0 'size +count +type +redop +time +algbw +busbw +#wrong +MPI time +speedup' "$(on 2)" \
    allreduce -b 8 -e 1M -f 32 -n 2 -w 1 -d float -o sum -c 1 --json out.json
  holds '[(x["size_bytes"], x["wrong"]) for x in r] == [(8, 0), (256, 0), (8192, 0), (262144, 0)]'
  holds 'all(abs(x["speedup"] * x["time_us"] / x["mpi_time_us"] - 1) < 1e-9 for x in r)'
  expect 0 'bool +product' "$(on 3)" allreduce -b 1000 -e 1000 -d all -o all --in-place \
    "${quick[@]}" --json out.json
  holds 'len(r) == 49'
  expect 0 'float16 +none' "$(on 3)" broadcast -e 1M -f 300 -r 2 -d half "${quick[@]}"
  for collective in allgather reduce-scatter alltoall; do
    expect 0 ' 600000 +50000 +float32' "$(on 3)" $collective -b 6 -e 600000 -f 10 "${quick[@]}"
  done
}

compression() {
  for codec in fp16 bf16 2bit:0.5 threshold:1 topk:0.01; do
    expect 0 "compression $codec" "$(on 3)" allreduce -b 4 -e 1M -f 50 -d all -o all -c 2 \
      --compression $codec "${quick[@]}" --json out.json
    holds 'len(r) == 4 * 3 * 2 and all(x["wrong"] == 0 for x in r)'
  done
  expect 0 'in place' "$(on 2)" allreduce -b 1M -e 1M --in-place --compression topk "${quick[@]}"
}

codec() {
  expect 0 'encode +ratio' "" codec -b 2 -e 1M -f 700 --run 100K -d half "${quick[@]}" \
    --json out.json
  holds 'len(r) == 3 * 8 and all(x["wrong"] == 0 for x in r)'
  expect 0 2bit:1 "$(on 2)" codec -e 1M --compression 2bit:1 "${quick[@]}" --json out.json
  holds '[round(x["bits_per_element"], 2) for x in r] == [2]'
  expect 2 'one of float' "" codec -d int32
  expect 2 'not a codec' "" codec --compression none
}

hosts() {
  "$root/scripts/netlab" check
  # Each of the two hosts must send half of the tensor twice.
  expect 0 'MPI links' "netlab 2 none $(on 2)" allreduce -b 4M -e 4M -n 3 -w 0 --json out.json
  holds 'all(1 <= r[0][key] / 2**23 < 1.15 for key in ("link_bytes", "mpi_link_bytes"))'
  expect 0 share "netlab 2 200mbit $(on 2)" urgent --large 4M "${quick[@]}" --json out.json
  holds 'r[0]["probes"] > 0 and r[0]["wrong"] == 0'
  NETLAB_SLOTS=2,1 expect 0 '3 ranks on 2 hosts' "netlab 2 none $(on 3)" info
}

replay() {
  local small=(--elements 1e5 --compute-ms 30 --steps 1 "${quick[@]}" --json out.json)
  expect 0 'gpt2 .* fifo' "$(on 2)" replay --clip "${small[@]}"
  holds 'len(r) == 6 and all(x["step_ms"] >= 30 and x["wrong"] == 0 for x in r)'
  printf 'tensor,elements,forward_macs\na,1,1\nb,3,2\n' >own.csv
  expect 0 own.csv "$(on 2)" replay --profile own.csv --no-overlap --link-rate 10 \
    --compression 2bit --schedule priority "${small[@]}"
  # b leaves after 13.3 ms of backward, both need 40 ms on the link, and forward takes 10 ms.
  holds '[round(x["ideal_ms"], 1) for x in r] == [63.3]'
}

store() {
  local small=(-b 1M --rows 20000 --ids 500 --profile vgg19 --elements 1e5 --compute-ms 10
    "${quick[@]}" --json out.json)
  expect 0 'pull\+push' "$(on 3)" store "${small[@]}"
  holds '[x["case"] for x in r[:7]] == ["memory"] * 3 + ["growth"] * 4'
  holds '[x["case"] for x in r[7:]] == ["dense", "replay", "rows", "rows", "unbounded"]'
  holds 'all(x["wrong"] == 0 for x in r[7:] + r[1:3]) and 0.95 < r[-2]["bytes_ratio"] < 1.1'
  expect 0 dense "$(on 2)" store --case dense --compression topk:0.1 "${small[@]}"
  expect 2 'applies to --case dense' "" store --compression fp16
}

overheads() {
  expect 0 unnamed "$(on 3)" pending --few 20 --many 200 "${quick[@]}" --json out.json
  holds '[(x["many"], x["wrong"]) for x in r] == [(200, 0)] * 2'
  expect 0 'step +traced +cost' "$(on 2)" tracing --profile vgg19 --elements 1e5 --compute-ms 10 \
    "${quick[@]}" --trace trace.json
  grep -q '"pid":1,.*"in transfer"' trace.json
}

info() {
  expect 0 '1 rank on 1 host' "" info
  GRADWIRE_SCHEDULE=fifo expect 0 'schedule +fifo' "$(on 2)" info --idle 0.1 --json out.json
  holds 'r[0]["cpu_percent"] >= 0'
  expect 0 reduce-scatter "" --help
  expect 0 --minbytes "" allreduce --help
}

misuse() {
  expect 2 "unknown command 'reduce'" "" reduce
  expect 2 'more than -e' "" allreduce -b 2M -e 1M
  expect 2 'needs -d float' "" allreduce -d int32 --compression fp16
  expect 2 'for allreduce only' "" allgather --compression fp16
  expect 2 "cannot write 'no/out.json'" "" info --json no/out.json
  expect 2 'No such file.*vgg19' "" replay --profile vgg
  expect 2 'the last rank is 1' "$(on 2)" broadcast --root 2
  [[ $(grep -c 'the last rank' output) == 1 ]]
}

wrong_values() {
  expect 1 '2 values were wrong' "$(on 2) env LD_PRELOAD=$faulty_allreduce" \
    allreduce -b 4K -e 4K --compression 2bit "${quick[@]}"
}

"$1"
