"""Files of fusions: what they keep, what they may overwrite, and what formatters may do to them."""

import json
import os
import pwd
import stat

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, execute, run_python, sample
from test_saved_definitions import FORMAT_1, rebuilt, scaling, varied

import nvfuser
import nvfuser_direct as direct
from nvfuser import _C, DataType, FusionCache, FusionDefinition, MemoryType, ParallelType
from nvfuser._define import serialization


@pytest.fixture(autouse=True)
def cache():
    FusionCache.reset()
    yield FusionCache.get()
    FusionCache.reset()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fusions.json"


def reloaded(cache, path):
    cache.serialize(path)
    cache.reset()
    cache.deserialize(path)
    return cache._fusion_with_id(0)


def sharded():
    mesh = direct.multidevice.DeviceMesh([0])
    with direct.FusionDefinition() as fd:
        x = fd.define_tensor([8, 4])
        fd.add_output(fd.ops.softmax(x, 1))
        fd.add_output(total := fd.ops.sum(x, [0]))
        x.outer_split(0, 1).axis(0).parallelize(ParallelType.mesh_x)
        x.set_allocation_domain(x.get_loop_domain(), new_contiguity=True)
        total.split(0, 1, inner_split=False).rfactor([1]).axis(0).parallelize(ParallelType.mesh_x)
        for tensor in x, total, next(each for each in fd.fusion.all_tvs() if "exp" in repr(each.definition())):
            tensor.set_device_mesh(mesh)
    return fd


def scheduled():
    with direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], True)
        fd.add_output(y := fd.ops.exp(fd.ops.neg(x)))
        y.set_allocation_domain(y.get_logical_domain()[::-1], True)
        tile = x.cache_after(cached_uses=x.uses())
        tile.set_memory_type(MemoryType.shared)
        y.set_memory_type(MemoryType["global"])
        y.reorder({0: 1}).merge(0).split(0, 32)
        y.axis(0).parallelize(ParallelType.grid_x)
        y.axis(1).parallelize(ParallelType.block_x)
        fd.sched.transform_like(y)
        fd.sched.parallelize_like(y, selected_parallel_types={ParallelType.grid_x, ParallelType.block_x})
        fd.sched.inline_most()
        fd.add_output(fd.ops.abs(tile))
    return fd


def state(fusion):
    tensors = fusion.all_tvs()
    storage = [(each.get_memory_type(), each.get_compute_at_position(), each.memory_order()) for each in tensors]
    return str(fusion), fusion.print_transforms(), storage, fusion._meshes


@pytest.mark.parametrize("make", [sharded, scheduled])
def test_files_and_repr_keep_shardings_and_schedules(cache, path, make):
    fd = make()
    cache.cache_compile(fd.fusion)
    for again in reloaded(cache, path), rebuilt(direct, repr(fd)).fusion:
        assert again == fd.fusion
        assert state(again) == state(fd.fusion)
        assert direct.translate_fusion(again) == repr(fd)


def test_a_sharded_fusion_runs_by_its_id(cache, path):
    cache.cache_compile(sharded().fusion)
    reloaded(cache, path)
    x = sample(8, 4)
    assert_close(execute(FusionDefinition(id=0), [x]), [x.softmax(1), x.sum(0)])


def test_repro_scripts_keep_a_multidevice_schedule():
    class Negation(FusionDefinition):
        def definition(self):
            self.x = self.define_tensor([8, 4])
            self.add_output(-self.x)

        def multidevice_schedule(self):
            self.sched._set_device_mesh(self.x, nvfuser.DeviceMesh([0]))
            self.sched.split(self.x, 1, 1, False)
            self.sched.parallelize(self.x, 1, ParallelType.mesh_x)

    fd, x, namespace = Negation(), sample(8, 4), {}
    fd.execute([x])
    exec(fd.repro_script_for([x]), namespace)
    (result,) = namespace["fd"].execute([x])
    assert result.axis_sharded_on(ParallelType.mesh_x) == 1
    assert_equal(result.local, -x)
    assert repr(namespace["fd"]) == repr(fd)


def from_inside_the_ir():
    with direct.FusionDefinition() as fd:
        fd.add_output(fd.ops.mean(fd.define_tensor([-1]), [0]).definition().input(0))
    return fd


def test_what_cannot_be_saved_is_named_and_the_rest_is_saved(cache, path):
    scaling()
    cache.cache_compile(from_inside_the_ir().fusion)
    with pytest.raises(RuntimeError, match=r"saved 1 of 2 fusions, but not id 1: .* from inside its IR"):
        cache.serialize(path)
    assert [each["id"] for each in json.loads(path.read_text())["fusions"]] == [0]


def test_links_and_permissions_are_kept(cache, path, tmp_path):
    scaling()
    (link := tmp_path / "link").symlink_to(path.name)
    cache.serialize(link)  # which leads nowhere yet
    path.chmod(0o644)
    cache.serialize(link)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o644)
    (hard := tmp_path / "hard").hardlink_to(path)
    scaling(factor=3)
    cache.serialize(hard)
    assert len(json.loads(path.read_text())["fusions"]) == 2


def with_checksum(fusions):
    return {"format": 1, "sha256": serialization.checksum(fusions), "fusions": fusions}


@pytest.mark.parametrize(
    "newer",
    [{"format": 2, "definitions": []}, with_checksum([{"id": 0, "calls": [["a_new_op", [], {}, None]]}])],
    ids=["format", "op"],
)
def test_a_newer_versions_file_is_never_overwritten(cache, path, newer, monkeypatch):
    path.write_text(text := json.dumps(newer))
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(path.parent))
    for save in lambda: cache.serialize(path), nvfuser.serialize:
        with pytest.raises(RuntimeError, match="a newer nvfuser wrote"):
            save()
    assert path.read_text() == text


def test_saving_at_exit_keeps_what_others_saved_and_says_what_it_cannot(path):
    path.write_text("damaged")
    finished = run_python(
        """
        import os, nvfuser
        from test_saved_files import from_inside_the_ir, scaling

        nvfuser.FusionCache.get()
        if os.fork() == 0:
            scaling(factor=2)
            nvfuser.serialize()
            os._exit(0)
        os.wait()
        scaling(factor=3)
        nvfuser.FusionCache.get().cache_compile(from_inside_the_ir().fusion)
        nvfuser.enable_automatic_serialization()
        """,
        NVFUSER_CACHE_DIR=str(path.parent),
    )
    assert finished.returncode == 0
    assert "was not saved in full: serialize: saved 1 of 2 fusions, but not id 1" in finished.stderr
    assert path.with_name("fusions.json.damaged").read_text() == "damaged"
    FusionCache.get().deserialize(path)
    assert [scaling(factor=factor).id() for factor in (3, 2)] == [0, 1]


def test_a_reset_cache_empties_the_folders_file_of_its_own_fusions(cache, path, monkeypatch):
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(path.parent))
    scaling()
    nvfuser.serialize()
    cache.reset()
    nvfuser.serialize()
    assert json.loads(path.read_text())["fusions"] == []


FORMATTERS = {
    "sorted": lambda saved: json.dumps(saved, indent=2, sort_keys=True).encode(),
    "tabs, CRLF and a BOM": lambda saved: json.dumps(saved, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda saved: json.dumps(saved, sort_keys=True).encode("utf-16"),
}


def with_keywords(count):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        for _ in range(count):
            fd.add_output(fd.ops.mul(fd.ops.sum(x, keepdim=True, dtype=DataType.Double, dims=[1]), 2.0))
    return fd


@pytest.mark.parametrize("formatter", FORMATTERS.values(), ids=FORMATTERS)
@pytest.mark.parametrize("source", ["this version", "one checksum", "the first release"])
def test_a_formatted_file_opens_whole_and_damage_to_it_is_seen(cache, path, formatter, source, caplog):
    definitions = [scaling(), varied(nvfuser), *([] if source == "the first release" else [with_keywords(2)])]
    cache.serialize(path)
    saved = json.loads((FORMAT_1 if source == "the first release" else path).read_text())
    saved = with_checksum(saved["fusions"]) if source == "one checksum" else saved
    path.write_bytes(formatter(saved))
    cache.reset()
    cache.deserialize(path)
    assert [FusionDefinition(id=each.id())._fusion == each._fusion for each in definitions] == [True] * len(definitions)
    assert not caplog.text
    path.write_bytes(formatter(json.loads(json.dumps(saved).replace('"mul"', '"add"'))))
    with pytest.raises(RuntimeError, match="checksum does not match"):
        cache.deserialize(path)


def test_a_sorted_file_with_too_many_orders_to_try_opens_with_a_warning(cache, path, caplog, monkeypatch):
    monkeypatch.setattr(serialization, "_SEARCHED_BYTES", 100_000)
    fd = with_keywords(6)
    cache.serialize(path)
    path.write_bytes(FORMATTERS["sorted"](with_checksum(json.loads(path.read_text())["fusions"])))
    cache.reset()
    cache.deserialize(path)
    assert FusionDefinition(id=0)._fusion == fd._fusion
    assert "cannot be checked for damage" in caplog.text


def test_equal_fusions_keep_both_their_ids(cache, path):
    first = json.loads(FORMAT_1.read_text())["fusions"][0]
    path.write_text(json.dumps(with_checksum([first, first | {"id": 5}])))
    cache.deserialize(path)
    assert repr(FusionDefinition(id=5)) == repr(FusionDefinition(id=0))


DAMAGE = {
    r"truncated or is not JSON \(.* line 1": lambda text: text[:100],
    "it is empty": lambda text: "",
    "no format number": lambda text: "[1, 2]",
    "it has no 'sha256'": lambda text: text.replace("sha256", "sum"),
    "it has format 2": lambda text: json.dumps({**json.loads(text), "format": 2}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_with_the_cause(cache, path, message):
    path.write_text(DAMAGE[message](FORMAT_1.read_text()))
    with pytest.raises(RuntimeError, match=f"cannot load fusions from {path}: .*{message}"):
        cache.deserialize(path)
    assert cache.num_fusions() == 0


def test_a_tilde_is_the_home_folder(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NVFUSER_CACHE_DIR", "~/x")
    execute(scaling(factor=0.8125), [torch.ones(4, device=DEVICE)])
    nvfuser.serialize()
    reloaded(cache, "~/saved")
    assert os.listdir(tmp_path) == ["home"]
    assert {each.suffix for each in (home / "x").iterdir()} >= {".json", ".kernel"}
    root = pwd.getpwuid(0)
    for given, meant in ("~", home), (f"~{root.pw_name}/x", f"{root.pw_dir}/x"), ("a/~", "a/~"):
        monkeypatch.setenv("NVFUSER_CACHE_DIR", given)
        assert str(_C.cache_directory()) == str(meant)
    monkeypatch.setenv("NVFUSER_CACHE_DIR", "~no such user/x")
    with pytest.raises(RuntimeError, match=r"NVFUSER_CACHE_DIR is .* names no home folder"):
        nvfuser.serialize()
    monkeypatch.delenv("NVFUSER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "~/caches")
    assert str(_C.cache_directory()) == str(home / "caches" / "nvfuser")
