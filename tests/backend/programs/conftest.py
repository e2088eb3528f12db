"""The tester's flags, and its summary. The flags exist when pytest is given this folder."""

from random_testing import in_batches, keep_only, one_thread, reported  # noqa: F401

QUICK_SHARE = 20
BATCH = 10


def pytest_addoption(parser):
    group = parser.getgroup("programs")
    group.addoption("--programs", type=int, metavar="N", help="run N random programs, and no other test")
    group.addoption("--programs-seed", type=int, default=0, metavar="S", help="which random programs to run")
    group.addoption("--programs-replay", metavar="SEED,...", help="run the programs that failures name")
    group.addoption(
        "--programs-on-reference",
        action="store_true",
        help="without a GPU, run fusions on the reference evaluator, which is quicker than compiling for the emulator",
    )


def pytest_generate_tests(metafunc):
    if "program_seeds" in metafunc.fixturenames:
        first = metafunc.config.getoption("programs_seed") * 10**7
        seeds = range(first, first + (metafunc.config.getoption("programs") or QUICK_SHARE))
        if replay := metafunc.config.getoption("programs_replay"):
            seeds = [int(seed) for seed in replay.split(",")]
        metafunc.parametrize("program_seeds", in_batches(seeds, BATCH), ids=lambda batch: str(batch[0]))


def pytest_collection_modifyitems(config, items):
    if config.getoption("programs") or config.getoption("programs_replay"):
        keep_only(items, "program_seeds")


def pytest_terminal_summary(terminalreporter):
    counts, failed = reported(terminalreporter, "programs"), reported(terminalreporter, "failed programs")
    if counts or failed:
        terminalreporter.section("random programs")
        for name, count in sorted(counts.items()):
            terminalreporter.line(f"{count:6} {name}")
        if failed:
            terminalreporter.line(f"{len(failed):6} failed: --programs-replay {','.join(map(str, sorted(failed)))}")
