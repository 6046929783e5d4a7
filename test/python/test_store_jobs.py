"""The store across whole jobs: restarts on other rank counts, and workers that leave early."""

import numpy as np

from launch import run_code

PRELUDE = """
    import os, signal, sys, time
    import numpy as np
    import gradwire as gw
    gw.init()
    kv = gw.KVStore()
"""

ADAM = """
    def train(steps):
        for step in steps:
            # Whole numbers, of which rank 0 pushes what the others leave of one fixed sum.
            gradient = np.arange(30_000, dtype=np.float32) % 7 - step
            mine = gradient - (gw.size() - 1) if gw.rank() == 0 else np.ones_like(gradient)
            kv.push("w", mine)
            kv.row_sparse_push("emb", [1, step + 2], mine[:8].reshape(2, 4))
        return np.concatenate([kv.pull("w"), kv.pull("emb").ravel()])
"""


def test_on_three_ranks_a_table_starts_and_adam_resumes_as_on_two(tmp_path):
    first = f"""
    kv.init("w", np.ones(30_000, np.float32))
    kv.init_rows("emb", 10, 4, "normal:1")
    schedule = dict(type="inverse_time", decay_steps=1, decay_rate=1)
    kv.set_optimizer("adam", lr=0.1, schedule=schedule)
    np.save(f"{tmp_path}/built{{gw.rank()}}", kv.pull("emb"))
    train([0, 1])
    kv.save("{tmp_path}/checkpoint")
    np.save(f"{tmp_path}/straight{{gw.rank()}}", train([2, 3]))
    """
    second = f"""
    kv.init_rows("emb", 10, 4, "normal:1")
    assert (kv.pull("emb") == np.load("{tmp_path}/built0.npy")).all()
    kv.load("{tmp_path}/checkpoint")
    np.save(f"{tmp_path}/resumed{{gw.rank()}}", train([2, 3]))
    """
    run_code(2, PRELUDE + ADAM + first)
    run_code(3, PRELUDE + ADAM + second)
    np.testing.assert_array_equal(
        np.load(tmp_path / "resumed2.npy"), np.load(tmp_path / "straight0.npy")
    )


def test_a_kill_in_mid_save_leaves_a_whole_checkpoint(tmp_path):
    killed = f"""
    import threading
    kv.init_rows("emb", 200_000, 64)
    ends = [0, 199_999]
    kv.save("{tmp_path}")
    kv.row_sparse_push("emb", ends, np.ones((2, 64), np.float32))
    def kill_once_writing():
        while not os.path.exists("{tmp_path}/generation-2/shard-1.safetensors"):
            pass
        os.kill(os.getpid(), signal.SIGKILL)
    if gw.rank() == 1:
        threading.Thread(target=kill_once_writing).start()
    kv.save("{tmp_path}")
    time.sleep(30)
    """
    check = f"""
    kv.load("{tmp_path}")
    assert len(np.unique(kv.row_sparse_pull("emb", [0, 199_999])[1])) == 1
    """
    assert run_code(2, PRELUDE + killed, check=False).returncode != 0
    run_code(None, PRELUDE + check)


def test_a_shard_serves_on_after_its_worker_has_left_for_longer_than_the_timeout():
    code = """
    kv.init("w", np.arange(50_000))
    if gw.rank() == 0:
        time.sleep(4)
        assert (kv.pull("w") == np.arange(50_000)).all()
    """
    run_code(2, PRELUDE + code, env={"GRADWIRE_TIMEOUT_SECONDS": 3})


def test_ctrl_c_interrupts_a_pull_and_a_collective_call():
    code = """
    kv.init("w", np.zeros(1))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    if gw.rank() == 0:
        for call in (lambda: kv.pushpull("w", np.ones(1)), lambda: kv.set_optimizer("sgd")):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            started = time.monotonic()
            try:
                call()
            except KeyboardInterrupt:
                assert time.monotonic() - started < 1.2
                print("interrupted")
    gw.barrier()
    """
    assert run_code(2, PRELUDE + code).stdout.count("interrupted") == 2


def test_an_async_store_trains_on_without_a_worker_that_has_exited():
    code = """
    kv = gw.KVStore("async")
    kv.init("w", np.zeros(50_000))
    kv.set_optimizer("sgd", lr=1)
    if gw.rank() == 0:
        time.sleep(0.5)
        for step in range(1, 4):
            assert (kv.pushpull("w", -np.arange(50_000.0)) == step * np.arange(50_000)).all()
    """
    run_code(2, PRELUDE + code)


def test_an_unbounded_table_follows_a_dictionary_across_restarts(tmp_path):
    for start, ranks in ((0, 2), (5, 3), (10, 1), (15, 2)):
        code = f"""
    from table_model import DictionaryTable, train_beside
    limits = dict(admit_after=2, evict_after_rounds=6, max_rows=60)
    model = DictionaryTable(**limits)
    train_beside(None, model, range({start}))
    if {start}:
        kv.load("{tmp_path}")
    else:
        kv.init_rows("t", None, 5, "normal:1", seed=3, **limits)
        kv.set_optimizer("rowwise_adagrad", lr=0.5, keys=["t"])
    train_beside(kv, model, range({start}, {start} + 5))
    kv.save("{tmp_path}")
    """
        run_code(ranks, PRELUDE + code)


def test_a_shard_that_runs_out_of_memory_names_the_table_and_keeps_its_rows(tmp_path):
    code = f"""
    import re, resource
    kv.set_optimizer("sgd", lr=1)
    kv.init_rows("users", None, 1024)
    rows = np.ones((200, 1024), np.float32)
    kv.row_sparse_push("users", range(200), rows)
    kv.row_counts("users")
    if gw.rank() == 1:
        mapped = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (150 << 20), resource.RLIM_INFINITY))
    try:
        for step in range(1, 2000):
            kv.row_sparse_push("users", [0, *range(200 * step + 1, 200 * step + 200)], rows)
            held = kv.row_counts("users").held
    except gw.OutOfMemory as error:
        print(error)
    assert kv.row_counts("users").held >= held > 200
    assert kv.row_sparse_pull("users", [0, 199])[1][:, 0].tolist() == [-2 * (step + 1), -2]
    kv.save("{tmp_path}")

    kv.row_sparse_push("users", range(-200, 0), rows)
    try:
        gw.rank() == 0 and kv.row_counts("users")
    except gw.OutOfMemory:
        pass
    try:
        kv.save("{tmp_path}")
    except gw.OutOfMemory as error:
        print(error)

    kv.set_row_limits("users", max_rows=1000)
    kv.row_sparse_push("users", range(-400, -200), rows)
    assert kv.row_counts("users").held == 1000
    """
    errors = run_code(2, PRELUDE + code).stdout.splitlines()
    assert len(errors) == 4
    assert all("rank 1 has no memory" in each and "table 'users'" in each for each in errors)
