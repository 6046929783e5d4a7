"""The cases behind the manual's tables and plots, in which gradwire runs beside its peers."""

import re

from registry.case import JOB, Case, Target, over_gloo
from registry.launch import Setting

PROFILES = {"vgg19": "VGG-19", "resnet50": "ResNet-50", "gpt2": "GPT-2"}

ONE_HOST = Setting(1, 2)
SLOW, FAST = Setting(2, link="100mbit"), Setting(2, link="1gbit")
SLOW_SETTINGS = [SLOW, Setting(4, link="100mbit")]
UNLIMITED = Setting(4, link="none")
GPT_SETTINGS = [Setting(4, link="100mbit"), Setting(4, link="10mbit", round_trip_ms=50)]
FAST_SETTINGS = [
    ONE_HOST,
    FAST,
    Setting(4, link="1gbit"),
    Setting(2, 2, "1gbit"),
    Setting(2, link="none"),
    UNLIMITED,
]


def _allreduce(setting: Setting, sizes: str) -> Case:
    return Case(
        f"allreduce-{setting.name}", setting, f"allreduce {sizes}", script=JOB, with_horovod=True
    )


def _replay(setting: Setting, profile: str, options: str, *targets: Target) -> Case:
    arguments = f"step replay-{profile} {options}"
    return Case(
        f"replay-{profile}-{setting.link}", setting, arguments, targets, JOB, with_horovod=True
    )


def _rung(name: str, rung: str, options: str, *variables: str) -> Case:
    arguments = f"replay --link-rate 119.5 --steps 1 -n 3 {options}"
    return Case(f"ladder-{name}", FAST, arguments, rung=rung, variables=variables)


def _converge(task: str, seed: int, entrants: str) -> Case:
    return Case(
        f"{task}-seed{seed}", SLOW, f"converge {task} --seed {seed} --with {entrants}", script=JOB
    )


def _learn(task: str, setting: Setting, entrant: str, steps: int, seed: int = 0) -> Case:
    where = "" if setting.link == "none" else f"-{setting.link}"
    name = f"learn-{task}-{re.sub('[:,]', '-', entrant)}-{steps}-seed{seed}{where}"
    return Case(
        name, setting, f"learn {task} --steps {steps} --seed {seed} --with {entrant}", script=JOB
    )


#: How many times sooner gradwire must reach the GPT's dense loss than DDP, and than any other peer.
SOONER = {GPT_SETTINGS[0]: (5, 1.5), GPT_SETTINGS[1]: (20, 1.5)}

#: An entrant, its steps, and the seeds that run on unlimited links. The first is the measure.
_RECIPES = [
    ("ddp:1", 1000, (0, 1, 2)),
    ("gradwire:int4", 1000, (1, 2)),
    ("local:5,1:int2", 1000, (0, 1, 2)),
    ("local:5,2:int2", 1400, (1, 2)),
    ("local:20,1:int2", 1800, (0, 1, 2)),
    ("powersgd:16", 1100, (0,)),
    ("postlocal:5", 1200, (0,)),
    ("localsgd:20", 1700, (0,)),
    ("localsgd:20", 1800, (0,)),
    ("diloco:20,4", 1900, (0,)),
    ("diloco:20,4", 2100, (0,)),
]
#: Whole runs on the slow links. The losses do not depend on the link, so they count as a seed too.
_RACES = [
    (GPT_SETTINGS[0], "gradwire:int4", 1000),
    (GPT_SETTINGS[1], "local:5,2:int2", 1400),
]
_TIMED = (
    "alone ddp:1 gradwire:int4 local:5,2:int2 local:20,1:int2 powersgd:16 postlocal:5 localsgd:20 "
    "diloco:20,4"
)
_DDP = "ddp:1 ddp:4 ddp:25 fp16:1 powersgd:1"
_CODECS = "overlap:2bit:0.5 overlap:topk:0.01"
_CNN_CODECS = "powersgd:1 powersgd:4 gradwire:topk:0.01 gradwire:topk:0.05"
_LSTM_CODECS = "powersgd:4 gradwire:topk:0.01"

CASES = [
    Case("embedding", Setting(4, link="1gbit"), "embedding", script=JOB),
    *(_allreduce(setting, "4 4K 256K 1M 4M 32M 256M") for setting in FAST_SETTINGS),
    *(_allreduce(setting, "4 4K 256K 1M 4M") for setting in SLOW_SETTINGS),
    *(
        _replay(SLOW, profile, f"--rounds 2 --samples 1 --with {_DDP} {_CODECS}")
        for profile in PROFILES
    ),
    _converge("cnn", 0, f"ddp:1 fp16:1 {_CNN_CODECS}"),
    _rung("whole", "Whole tensors, in order of arrival", "--schedule fifo --no-overlap",
          "GRADWIRE_SLICE_BYTES=256M"),
    _rung("slicing", "and slicing", "--schedule fifo --no-overlap"),
    _rung("priority", "and priority", "--schedule priority --no-overlap"),
    _rung("overlap", "and overlap", "--schedule priority"),
    _rung("2bit", "and `2bit:0.5`", "--schedule priority --compression 2bit:0.5"),
    _rung("fifo", "Slicing and overlap, without priority", "--schedule fifo"),
    *(
        _replay(FAST, profile,
                f"--rounds 3 --samples 1 --with {_DDP} gradwire overlap {_CODECS}",
                over_gloo(factor, overlap=True))
        for profile, factor in zip(PROFILES, (1.28, 1.28, 1.1), strict=True)
    ),
    _converge("lstm", 0, f"ddp:1 fp16:1 {_LSTM_CODECS}"),
    *(_converge("cnn", seed, _CNN_CODECS) for seed in (1, 2)),
    *(
        _learn("gpt", UNLIMITED, entrant, steps, seed)
        for entrant, steps, seeds in _RECIPES
        for seed in seeds
    ),
    *(_learn("gpt", *race) for race in _RACES),
    Case("step-gpt-100mbit", GPT_SETTINGS[0], f"step gpt --rounds 5 --samples 1 --with {_TIMED}",
         script=JOB),
    Case("step-gpt-10mbit", GPT_SETTINGS[1], f"step gpt --rounds 3 --samples 1 --with {_TIMED}",
         script=JOB),
    *(
        _learn("distilgpt2", Setting(2, link="none"), entrant, 100)
        for entrant in ("ddp:25", "gradwire:int4", "local:20:int2")
    ),
]  # fmt: skip
