"""Cables that take time, for netlab: `delay_line.py SECONDS LOSS_PERCENT NAME:NAME...`.

Each pair of names becomes two tap devices, and a frame that is sent on one arrives on the other
SECONDS later. Unlike netem, this needs no module that sandboxes' kernels often lack.
Frames are lost only on their way from the second name to the first, so once on a path of two
cables. It prints a line once the devices exist.
"""

import collections
import contextlib
import fcntl
import os
import random
import select
import struct
import sys
import time

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2
LARGEST_FRAME = 1 << 17


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    # TCP then hands over up to 64 KiB in a frame, which leaves the cores to the job.
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def carry(other_end: dict[int, int], seconds: float, loss: dict[int, float]) -> None:
    on_the_way: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        wait = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
        for tap in select.select(other_end, [], [], wait)[0]:
            frame = os.read(tap, LARGEST_FRAME)
            if random.random() >= loss[tap]:
                on_the_way.append((time.monotonic() + seconds, other_end[tap], frame))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            _, tap, frame = on_the_way.popleft()
            with contextlib.suppress(OSError):  # a device that is down loses the frame
                os.write(tap, frame)


def main() -> None:
    other_end: dict[int, int] = {}
    loss: dict[int, float] = {}
    for pair in sys.argv[3:]:
        near, far = map(open_tap, pair.split(":"))
        other_end |= {near: far, far: near}
        loss |= {near: 0, far: float(sys.argv[2]) / 100}
    print("ready", flush=True)
    carry(other_end, float(sys.argv[1]), loss)


if __name__ == "__main__":
    main()
