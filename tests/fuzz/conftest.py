"""The fuzzer's flags, and its summary. The flags exist when pytest is given this folder."""

from random_testing import in_batches, keep_only, one_thread, reported  # noqa: F401

BATCH = 50


def pytest_addoption(parser):
    group = parser.getgroup("fuzz")
    group.addoption("--fuzz-graphs", type=int, metavar="N", help="run N random graphs, and no other test")
    group.addoption("--fuzz-seed", type=int, default=0, metavar="S", help="which random graphs, schedules or products")
    group.addoption("--fuzz-replay", metavar="SEED:OPS", help="run the one graph that a failure names")
    group.addoption("--fuzz-shrink", action="store_true", help="cut a failing graph down before reporting it")
    group.addoption("--fuzz-schedules", type=int, metavar="N", help="run N random schedules, and no other test")
    group.addoption("--fuzz-tiles", type=int, metavar="N", help="run N random schedules with TMA, and no other test")
    group.addoption("--fuzz-replay-tiles", type=int, metavar="SEED", help="run the one of those that a failure names")
    group.addoption("--fuzz-reshapes", type=int, metavar="N", help="run N schedules of reshapes, and no other test")
    group.addoption("--fuzz-replay-reshapes", type=int, metavar="SEED", help="run the one that a failure names")
    group.addoption("--fuzz-matmuls", type=int, metavar="N", help="run N random large products, and no other test")
    group.addoption("--fuzz-replay-matmul", type=int, metavar="SEED", help="run the one product that a failure names")
    group.addoption(
        "--fuzz-replay-schedule", type=int, metavar="SEED", help="run the one schedule that a failure names"
    )


def pytest_generate_tests(metafunc):
    if "batch" in metafunc.fixturenames:
        total = 1 if metafunc.config.getoption("fuzz_replay") else metafunc.config.getoption("fuzz_graphs") or 60
        size = min(BATCH, (total + 1) // 2)
        batches = [(first, min(size, total - first)) for first in range(0, total, size)]
        metafunc.parametrize(("batch", "count"), batches)
    if "seeds" in metafunc.fixturenames:
        first = metafunc.config.getoption("fuzz_seed") * 10**7
        seeds = range(first, first + (metafunc.config.getoption("fuzz_schedules") or 2 * BATCH))
        if (replay := metafunc.config.getoption("fuzz_replay_schedule")) is not None:
            seeds = [replay]
        metafunc.parametrize("seeds", in_batches(seeds, 2 * BATCH))
    if "tile_seeds" in metafunc.fixturenames:
        first = metafunc.config.getoption("fuzz_seed") * 10**7
        seeds = range(first, first + (metafunc.config.getoption("fuzz_tiles") or BATCH))
        if (replay := metafunc.config.getoption("fuzz_replay_tiles")) is not None:
            seeds = [replay]
        metafunc.parametrize("tile_seeds", in_batches(seeds, BATCH))
    if "reshape_seeds" in metafunc.fixturenames:
        first = metafunc.config.getoption("fuzz_seed") * 10**7
        seeds = range(first, first + (metafunc.config.getoption("fuzz_reshapes") or 30))
        if (replay := metafunc.config.getoption("fuzz_replay_reshapes")) is not None:
            seeds = [replay]
        metafunc.parametrize("reshape_seeds", in_batches(seeds, BATCH))
    if "matmul_seeds" in metafunc.fixturenames:
        first = metafunc.config.getoption("fuzz_seed") * 10**7
        seeds = range(first, first + (metafunc.config.getoption("fuzz_matmuls") or 40))
        if (replay := metafunc.config.getoption("fuzz_replay_matmul")) is not None:
            seeds = [replay]
        metafunc.parametrize("matmul_seeds", in_batches(seeds, 20))


def pytest_collection_modifyitems(config, items):
    if config.getoption("fuzz_graphs") or config.getoption("fuzz_replay"):
        keep_only(items, "batch")
    elif config.getoption("fuzz_schedules") or config.getoption("fuzz_replay_schedule") is not None:
        keep_only(items, "seeds")
    elif config.getoption("fuzz_tiles") or config.getoption("fuzz_replay_tiles") is not None:
        keep_only(items, "tile_seeds")
    elif config.getoption("fuzz_reshapes") or config.getoption("fuzz_replay_reshapes") is not None:
        keep_only(items, "reshape_seeds")
    elif config.getoption("fuzz_matmuls") or config.getoption("fuzz_replay_matmul") is not None:
        keep_only(items, "matmul_seeds")


def pytest_terminal_summary(terminalreporter):
    reached, schedules = reported(terminalreporter, "fuzzed"), reported(terminalreporter, "schedules")
    if schedules:
        terminalreporter.section("schedule fuzzer")
        terminalreporter.line(", ".join(f"{count} {name}" for name, count in sorted(schedules.items())))
    if reached:
        plans = {name.removeprefix("plan: "): reached.pop(name) for name in sorted(reached) if name.startswith("plan")}
        terminalreporter.section("fuzzer")
        terminalreporter.line("passed: " + ", ".join(f"{count} {name}" for name, count in reached.items()))
        terminalreporter.line("graphs by kind of plan: " + ", ".join(f"{name} {n}" for name, n in plans.items()))
