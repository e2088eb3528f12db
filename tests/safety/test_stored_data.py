"""The cache folder under many processes, kills, strangers and a full disk; and saved fusions under damage."""

import fcntl
import json
import os
import random
import signal
import stat
from pathlib import Path

import pytest
from support import run_python
from test_disk_cache import is_hit
from test_saved_definitions import FORMAT_1

import nvfuser
from nvfuser._define import serialization


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path / "cache"))
    # For the processes that fork, or limit the size of files.
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return tmp_path / "cache"


def test_sixteen_processes_share_the_folder_and_some_are_killed_as_they_write(folder, is_soak):
    finished = run_python(f"""
        import os, resource, signal, torch
        from safety.scenarios import adding

        def cubin(constant):
            return adding(constant).compile_for([torch.empty(8, device="meta")]).kernels[0].cubin

        def work(number):
            if number % 4 == 0:  # the kernel kills it when a file reaches this size
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (100 + 200 * number,) * 2)
                cubin(-1 - number)
            return all(cubin(constant) == right[constant] for constant in sorted(right, reverse=number % 2))

        folder, os.environ["NVFUSER_CACHE_DIR"] = os.environ["NVFUSER_CACHE_DIR"], "{folder}_apart"
        right = {{constant: cubin(constant) for constant in range({60 if is_soak else 3})}}
        os.environ["NVFUSER_CACHE_DIR"] = folder
        os.environ["NVFUSER_CACHE_BYTES"] = "{200_000 if is_soak else ""}"
        children = [os.fork() or os._exit(not work(number)) for number in range(16)]
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(statuses == [-signal.SIGXFSZ, 0, 0, 0] * 4 or statuses)
        print(work(1))
    """)
    assert (finished.stdout, finished.stderr) == ("True\nTrue\n", "")
    assert sorted(each.stat().st_size for each in folder.glob("partial-*")) == [100, 900, 1700, 2500]


def test_a_full_disk_costs_one_warning_and_leaves_nothing(folder):
    finished = run_python("""
        import resource, nvfuser
        from safety.scenarios import compile_one
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
        nvfuser.enable_automatic_serialization()
        print([compile_one(constant) for constant in range(3)])
    """)
    assert (finished.returncode, finished.stdout) == (0, "[True, True, True]\n")
    kernels, definitions = finished.stderr.splitlines()
    assert f"cannot write to {folder}" in kernels
    assert "the FusionCache was not saved" in definitions
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("create", [lambda: is_hit(11), nvfuser.serialize], ids=["kernels", "definitions"])
@pytest.mark.parametrize("ending", ["", "/"])
def test_the_folder_is_private(folder, create, ending, monkeypatch):
    monkeypatch.setenv("NVFUSER_CACHE_DIR", f"{folder}{ending}")
    create()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o600}


def test_what_a_killed_serialize_left_is_swept_once_it_is_old(folder):
    finished = run_python("""
        import resource, signal, nvfuser
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))
        nvfuser.serialize()
    """)
    assert finished.returncode == -signal.SIGXFSZ
    (left,) = folder.iterdir()
    nvfuser.serialize()
    assert left.exists(), "its writer may still be at work"
    (folder / "fusions.json.partial-of mine").touch()
    for each in folder.iterdir():
        os.utime(each, (0, 0))
    nvfuser.serialize()
    assert sorted(os.listdir(folder)) == ["fusions.json", "fusions.json.partial-of mine"]


def test_definitions_go_where_kernels_do(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFUSER_CACHE_DIR", name := str(tmp_path / os.fsdecode(b"not UTF-8: \xff")))
    nvfuser.serialize()
    is_hit(11)
    assert {each.suffix for each in Path(name).iterdir()} >= {".json", ".kernel"}
    for variable in ("NVFUSER_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(FileNotFoundError, match="there is no cache folder"):
        nvfuser.serialize()


def test_another_users_definitions_are_not_loaded(folder):
    is_hit(11)
    nvfuser.serialize()
    count = "import nvfuser; print(nvfuser.FusionCache.get().num_fusions())"
    assert int(run_python(count).stdout) > 0
    with_another_users(folder / "fusions.json")
    assert int(run_python(count).stdout) == 0


def test_a_warning_that_cannot_be_written_fails_no_call():
    finished = run_python("""
        import os, torch
        from support import define
        os.environ["NVFUSER_CACHE_DIR"] = "/dev/null/cache"
        os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
        x = torch.ones(8)
        print(len(define(lambda ops, x: ops.add(x, 1), [x]).compile_for([x]).kernels))
    """)
    assert finished.stdout == "1\n"


def with_another_kernel(entry):
    is_hit(12)
    next(each for each in entry.parent.glob("*.kernel") if each != entry).replace(entry)


def with_a_pipe(entry):
    entry.unlink()
    os.mkfifo(entry)


def with_another_users(entry):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(entry, 12345, -1)


@pytest.mark.parametrize(
    "replace",
    [with_another_kernel, with_a_pipe, with_another_users, lambda entry: os.truncate(entry, 1 << 36)],
    ids=["another kernel", "a pipe", "another user's", "huge"],
)
def test_a_foreign_entry_is_a_miss_and_is_replaced(folder, replace):
    is_hit(11)
    replace(*folder.glob("*.kernel"))
    assert [is_hit(11), is_hit(11)] == [False, True]


def test_a_stopped_process_that_holds_the_lock_stops_no_other(folder):
    is_hit(11)
    with (folder / "kernels.usage").open() as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        assert [is_hit(12), is_hit(12)] == [False, True]


def loads(path):
    try:
        serialization.rebuilt(serialization.read(path), path)
    except RuntimeError as error:
        assert str(error).startswith("cannot load fusions from")  # noqa: PT017
        return False
    return True


def test_damaged_bytes_are_refused(tmp_path, is_soak):
    chance, original = random.Random(0), FORMAT_1.read_bytes().strip()
    for _ in range(20_000 if is_soak else 300):
        at = chance.randrange(len(original))
        damaged = original[:at] + chance.choice([b"", chance.randbytes(1) + original[at + 1 :], original[at + 1 :]])
        (tmp_path / "saved").write_bytes(damaged)
        assert not loads(tmp_path / "saved") or json.loads(damaged) == json.loads(original)
    (tmp_path / "saved").write_bytes(b"[" * 100_000)
    assert not loads(tmp_path / "saved")


ODD_VALUES = [
    *(None, True, 0, -1, 33, 2**31, 2**63, -(2**70), 1e400, 0.5, "", "__class__", "add_output", "define_vector"),
    *([], [[]], [-1] * 40, {}, {"T": 999}, {"S": 0}, {"V": 0}, {"dtype": "Null"}, {"float": "00"}),
]


def places_in(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], list | dict):
            yield from places_in(tree[key])


def test_nonsense_with_a_right_checksum_is_refused_or_loads(tmp_path, is_soak):
    chance, outcomes = random.Random(0), []
    for _ in range(30_000 if is_soak else 400):
        fusions = json.loads(FORMAT_1.read_bytes())["fusions"]
        places = list(places_in(fusions))
        for (parent, key), (other, other_key) in (chance.sample(places, 2) for _ in range(chance.randint(1, 2))):
            parent[key] = json.loads(json.dumps(chance.choice([chance.choice(ODD_VALUES), other[other_key]])))
        saved = {"format": 1, "sha256": serialization.checksum(fusions), "fusions": fusions}
        (tmp_path / "saved").write_text(json.dumps(saved))
        outcomes.append(loads(tmp_path / "saved"))
    assert 0.02 < sum(outcomes) / len(outcomes) < 0.5
