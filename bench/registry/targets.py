"""The cases that are there for their targets."""

import math
import statistics
from dataclasses import replace
from typing import Any

from registry.case import JOB, Case, Measure, Row, Target, highest, lowest, over_gloo, ratio
from registry.launch import Setting

ROUND_TRIP_MS = 100


def beyond_share(times: float) -> Target:
    def figure(rows: list[Row]) -> float:
        return max(float(row["peak_mib"] - times * row["share_mib"]) for row in rows)

    return Target(f"peak MiB over {times} times the share", figure, at_most=128)


def growth_over_log(key: str) -> Measure:
    """The most that a figure exceeds the smallest job's, once both are divided by log N."""

    def figure(rows: list[Row]) -> float:
        costs = [float(row[key]) / math.log(row["ranks"]) for row in rows]
        return max(costs) / costs[0]

    return figure


def speedup(at_least: float) -> Target:
    return Target("speed over MPI's, at the worst size", lowest("speedup"), at_least=at_least)


def fewer_bytes(at_least: float) -> Target:
    return Target("dense bytes on links over ours", ratio("mpi_link_bytes", "link_bytes"), at_least)


def on_links(name: str, arguments: str, *targets: Target, hosts: int = 2) -> Case:
    return Case(name, Setting(hosts, link="1gbit"), arguments, targets)


def on_long_links(name: str, arguments: str, *targets: Target, **differences: Any) -> Case:
    setting = Setting(2, link="1gbit", round_trip_ms=ROUND_TRIP_MS)
    return Case(f"long-{name}", replace(setting, **differences), arguments, targets)


def round_trips(key: str, milliseconds: float, at_most: float) -> Target:
    """`key` is in units of so many `milliseconds`."""
    return Target(
        "round trips", lambda rows: rows[0][key] * milliseconds / ROUND_TRIP_MS, at_most=at_most
    )


def encoding(codec: str, at_most: float) -> Case:
    target = Target("encoding time over memcpy's", highest("encode_ratio"), at_most=at_most)
    return Case(
        f"encode-{codec.partition(':')[0]}", Setting(1), f"codec --compression {codec}", [target]
    )


def beside_gloo(
    name: str, arguments: str, *targets: Target, link: str | None = None, hosts: int = 2
) -> Case:
    setting = Setting(hosts, link=link) if link else Setting(1, hosts)
    return Case(f"torch-{name}", setting, arguments, targets, JOB)


def over_unclipped(at_most: float) -> Target:
    return Target("step over our unclipped one", highest("over_unclipped"), at_most=at_most)


def growth_exponent(rows: list[Row]) -> float:
    """1 if the time of a crowd grows as its size does, and 2 if as the square."""
    return max(1 + math.log(row["ratio"], row["many"] / row["few"]) for row in rows)


def over_the_best_peer(rows: list[Row]) -> float:
    ours = min(rows[0][f"{way}_seconds"] for way in ("collection", "prefetch"))
    return float(min(rows[0][f"{way}_seconds"] for way in TORCHREC.split()) / ours)


TORCHREC = "torchrec torchrec-pipelined"
LARGE = "allreduce -b 64M -e 64M -n 5 -w 1"
AFTER_400_MB = "allreduce -b 64M -e 64M -n 5 -w 6"
GIBIBYTE = "allreduce -b 1G -e 1G -n 2 -w 0 --in-place --no-mpi"
GLOO = "--with ddp:1 ddp:4 ddp:25"
MEMORY = Target("extra MiB a rank", highest("extra_memory_mib"), at_most=64)
IN_A_HOST = [
    speedup(1.2),
    Target(
        "speed over MPI's, geometric mean",
        lambda rows: statistics.geometric_mean(row["speedup"] for row in rows),
        at_least=2,
    ),
]

CASES = [
    Case("one-host", Setting(1, 2), "allreduce -b 256K -e 64M", IN_A_HOST),
    Case("one-host-in-place", Setting(1, 2), "allreduce -b 256K -e 64M --in-place", IN_A_HOST),
    Case(
        "one-host-arrays",
        Setting(1, 2),
        "arrays 256K 512K 1M 2M 4M 8M 16M 32M 64M --rounds 9",
        IN_A_HOST,
        script=JOB,
    ),
    Case(
        "four-bytes",
        Setting(1, 2),
        "allreduce -b 4 -e 4 -n 50",
        [Target("time over MPI's", ratio("time_us", "mpi_time_us"), at_most=10)],
    ),
    on_links(
        "dense-2", LARGE, speedup(0.97), Target("% of a core", highest("cpu_percent"), at_most=20)
    ),
    on_links("dense-4", LARGE, speedup(0.97), hosts=4),
    on_links(
        "urgent",
        "urgent --large 32M --urgent 4K",
        Target("latency in % of the large tensor's time", highest("latency_percent"), at_most=2),
    ),
    *(
        on_links(
            f"urgent-{name}",
            f"urgent --large 32M --urgent 4K --{which}-by-store",
            Target(
                "latency in % of the large tensor's time", highest("latency_percent"), at_most=3
            ),
        )
        for name, which in (("behind-store", "large"), ("pushpull", "urgent"))
    ),
    on_links("small", "allreduce -b 4 -e 4K -f 1024 -n 50 --batch 100", speedup(0.6)),
    on_links("send", "send -b 32M -e 32M -n 5 -w 1", speedup(0.95)),
    on_long_links("dense", AFTER_400_MB, speedup(1.35)),
    on_long_links("dense-20ms", AFTER_400_MB, speedup(1), round_trip_ms=20),
    on_long_links("dense-4", AFTER_400_MB, speedup(1), hosts=4),
    on_long_links("dense-lossy", AFTER_400_MB, speedup(1), loss_percent=1),
    on_long_links(
        "small",
        "allreduce -b 64 -e 64 -n 3 -w 1 --batch 10 --no-mpi",
        round_trips("time_us", 1e-3, 0.75),
    ),
    on_long_links(
        "urgent",
        "urgent --large 64M --urgent 4K --probes 3 -n 3 -w 2",
        round_trips("latency_ms", 1, 2),
    ),
    *(
        on_links(
            f"replay-{profile}",
            f"replay --profile {profile} --link-rate 119.5 --schedule priority",
            Target("% over the ideal schedule", highest("over_ideal_percent"), at_most=5),
        )
        for profile in ("vgg19", "resnet50", "gpt2")
    ),
    *(
        on_links(
            f"replay-clipped-{profile}",
            f"replay --clip --profile {profile} --link-rate 119.5 --schedule priority",
            Target("% over the unclipped ideal", highest("over_ideal_percent"), at_most=5),
        )
        for profile in ("vgg19", "resnet50", "gpt2")
    ),
    Case("memory-one-host", Setting(1, 2), GIBIBYTE, [MEMORY]),
    Case("memory-two-hosts", Setting(2, link="none"), GIBIBYTE, [MEMORY]),
    Case(
        "idle",
        Setting(1, 2),
        "info --idle 10",
        [Target("% of a core", highest("cpu_percent"), at_most=1)],
    ),
    replace(
        on_links(
            "elastic",
            "",
            Target("s from a kill to a step, less a cold start", highest("kill"), at_most=2),
            Target("the same for a cut link, less the timeout", highest("cut"), at_most=5),
            Target("a commit's pause over memcpy's", highest("commit_ratio"), at_most=3),
            Target("% of a core, idle", highest("idle_percent"), at_most=1),
            hosts=3,
        ),
        script="pytorch/elastic.py",
        launches_itself=True,
    ),
    *(encoding(codec, 1.5) for codec in ("int8", "int4", "int2", "2bit")),
    encoding("threshold:2.576", 2),  # one normal value in a hundred passes
    encoding("topk:0.01", 5),
    on_links("int4-2", f"{LARGE} --compression int4", speedup(6), fewer_bytes(6.5)),
    on_links("int4-4", f"{LARGE} --compression int4", fewer_bytes(6.5), hosts=4),
    on_links("2bit-2", f"{LARGE} --compression 2bit:0.5", speedup(8)),
    on_links("topk-2", f"{LARGE} --compression topk:0.01", speedup(8)),
    on_links("fp16-2", f"{LARGE} --compression fp16", speedup(1.9)),
    on_links("fp16-4", f"{LARGE} --compression fp16", speedup(1.9), hosts=4),
    on_links(
        "2bit-4-bytes",
        f"{LARGE} --compression 2bit:0.5",
        fewer_bytes(10),
        hosts=4,
    ),
    on_links(
        "store-dense",
        "store --case dense",
        Target("speed over allreduce's", lowest("speed_ratio"), at_least=0.9),
    ),
    *(
        on_links(
            f"store-{profile}",
            f"store --case replay --profile {profile}",
            Target("step over allreduce's", ratio("time_ms", "allreduce_time_ms"), at_most=1.1),
        )
        for profile in ("vgg19", "resnet50", "gpt2")
    ),
    Case(
        "store-rows",
        Setting(1, 2),
        "store --case rows -n 15",
        [
            Target("bytes over the remote rows and ids", highest("bytes_ratio"), at_most=1.1),
            Target("time on 10^7 rows over 10^6", lambda rows: rows[1]["slowdown"], at_most=1.3),
        ],
    ),
    Case(
        "store-memory",
        Setting(1, 4),
        "store --case memory",
        [beyond_share(1.2)],
    ),
    Case(
        "store-one-host",
        Setting(1, 2),
        "store --case dense -b 32M -n 30",
        [Target("speed over allreduce's", lowest("speed_ratio"), at_least=0.6)],
    ),
    Case(
        "store-unbounded",
        Setting(1, 2),
        "store --case unbounded -n 25",
        [Target("time over a fixed table's", highest("slowdown"), at_most=1.3)],
    ),
    Case(
        "store-growth",
        Setting(1, 2),
        "store --case growth",
        [
            beyond_share(1.3),
            Target(
                "slowest step over the median", lambda rows: rows[0]["slowest_step"], at_most=10
            ),
        ],
    ),
    replace(
        beside_gloo(
            "collection",
            "recommender collection merged",
            Target(
                "step over one merged table's",
                ratio("collection_seconds", "merged_seconds"),
                at_most=1.3,
            ),
        ),
        setting=Setting(2, link="1gbit", round_trip_ms=10),
    ),
    replace(
        beside_gloo(
            "torchrec",
            f"recommender collection prefetch {TORCHREC}",
            Target("speed over TorchRec's best", over_the_best_peer, at_least=1.5),
            link="1gbit",
        ),
        environment="torchrec",
    ),
    Case(
        "pending",
        Setting(1, 2),
        "pending --many 100000 -n 9 -w 1",
        [Target("exponent of the cost, 1,000 to 100,000", growth_exponent, at_most=1.25)],
    ),
    on_links("tracing", "tracing", Target("% added to a step", highest("cost_percent"), at_most=3)),
    Case(
        "simulated-scale",
        Setting(1),
        "--most-ranks-in-step 0",
        [
            Target("% over the bandwidth bound", highest("over_bound_percent"), at_most=15),
            # 2 log N - 1 messages, which is logarithmic, approach 1.2 times their ratio at 8 ranks.
            *(
                Target(f"negotiation {cost} over log N", growth_over_log(key), at_most=1.2)
                for cost, key in (
                    ("bytes", "negotiation_bytes"),
                    ("messages", "negotiation_messages"),
                    ("time", "negotiation_us"),
                )
            ),
        ],
        simulated=True,
    ),
    *(
        beside_gloo(
            f"clipped-{profile}",
            f"step clipped-replay-{profile} {GLOO} overlap unclipped",
            over_gloo(1.25, overlap=True),
            over_unclipped(1.03),
            link="1gbit",
        )
        for profile in ("vgg19", "resnet50")
    ),
    *(
        beside_gloo(
            f"clipped-{profile}-4",
            f"step clipped-replay-{profile} --rounds 5 --samples 3 --with overlap unclipped",
            over_unclipped(1.05),
            link="1gbit",
            hosts=4,
        )
        for profile in ("vgg19", "resnet50")
    ),
    beside_gloo(
        "clipped-gpt2",
        f"step clipped-replay-gpt2 --rounds 4 --samples 3 {GLOO} overlap",
        over_gloo(1.12, overlap=True),
        link="1500mbit",
    ),
    beside_gloo(
        "table",
        "step table --with gradwire",
        Target("bytes over the touched rows'", highest("bytes_ratio"), at_most=1.2),
        link="1gbit",
    ),
    Case(
        "torch-distilgpt2",
        Setting(2, link="none"),
        "step distilgpt2 --rounds 2 --with ddp:25 alone",
        [
            over_gloo(1.15, overlap=True),
            Target("largest difference from DDP's loss", highest("loss_spread"), at_most=1e-3),
        ],
        script=JOB,
        then_balanced="step distilgpt2 --rounds 3 --with ddp:4 ddp:25 overlap alone",
    ),
    beside_gloo(
        "trainers",
        "trainers accelerate transformers lightning",
        over_gloo(1.2),
        Target("step over that of a plain loop", highest("over_loop"), at_most=1.03),
        link="1gbit",
    ),
    beside_gloo(
        "finetune", "trainers finetune --rounds 1 --samples 2", over_gloo(5), link="100mbit"
    ),
    replace(
        beside_gloo(
            "hsdp",
            "hsdp",
            Target("dense bytes on links over ours", lowest("fewer_bytes"), at_least=3.5),
            Target("% over the dense loss", highest("loss_percent"), at_most=1),
        ),
        setting=Setting(2, 2, "none"),
    ),
    replace(
        beside_gloo(
            "report",
            "report",
            Target(
                "share of the causes that are right",
                lambda rows: statistics.mean(row["is_right"] for row in rows),
                at_least=1,
            ),
            Target("% error of the worst prediction", highest("error_percent"), at_most=20),
            Target("% of a step spent on measuring", highest("cost_percent"), at_most=1),
        ),
        setting=Setting(2, link="200mbit"),
    ),
    replace(
        beside_gloo(
            "report-long",
            "report --long",
            Target("share of the causes that are right", lowest("is_right"), at_least=1),
            Target("% error of the worst prediction", highest("error_percent"), at_most=20),
        ),
        setting=Setting(2, link="1gbit", round_trip_ms=ROUND_TRIP_MS),
    ),
    beside_gloo("four-bytes", "four-bytes", over_gloo(10)),
    beside_gloo(
        "tiny-tensors",
        f"step tiny-tensors --rounds 30 {GLOO} gradwire alone",
        Target("added time over DDP's", highest("added_time_ratio"), at_most=0.5),
    ),
    *(
        beside_gloo(
            model + suffix,
            f"step {model} --rounds {rounds}",
            over_gloo(1),
            over_gloo(1, overlap=True),
            link=link,
        )
        for model, rounds in (("cnn", 40), ("transformer", 12))
        for link, suffix in ((None, ""), ("1gbit", "-2"))
    ),
]
