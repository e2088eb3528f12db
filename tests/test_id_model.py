"""`nvfuser_direct.idm`. The rules of each mode are tested in C++."""

import gc

import pytest

from nvfuser_direct import FusionDefinition, IdMappingMode, idm


def test_a_mapping_by_hand_reaches_equal_reshapes():
    with FusionDefinition() as fd:
        x, y = (fd.define_tensor([10, 20]) for _ in range(2))
        a, b = (fd.ops.reshape(tensor, [20, 10]) for tensor in (x, y))
        fd.add_output(a)
        fd.add_output(b)
    graph = idm.IdModel(fd.fusion).maybe_build_graph(IdMappingMode.exact)
    sets = graph.disjoint_val_sets()
    gc.collect()
    assert not sets.strict_are_mapped(a.axis(0), b.axis(0))
    for axis in range(2):
        graph.map_vals(val0=x.axis(axis), val1=y.axis(axis))
    assert sets.strict_are_mapped(entry0=a.axis(0), entry1=b.axis(0))
    assert not sets.strict_are_mapped(a.axis(0), b.axis(1))
    with pytest.raises(RuntimeError, match="expected an axis"):
        graph.map_vals(x, y)
    with pytest.raises(RuntimeError, match="in none of the sets"):
        sets.strict_are_mapped(x, y)


def test_each_mode_has_its_own_graph():
    with FusionDefinition() as fd:
        column, matrix = fd.define_tensor([-1, 1]), fd.define_tensor([-1, -1])
        total = fd.ops.add(column, matrix)
        fd.add_output(total)
    total.split(0, 1)
    model = idm.IdModel(fd.fusion, build_graphs=True, allow_self_mapping=False, validate=True)

    def modes_mapping(a, b):
        graphs = {name: model.maybe_build_graph(mode) for name, mode in IdMappingMode.__members__.items()}
        return {name for name, graph in graphs.items() if graph.disjoint_val_sets().strict_are_mapped(a, b)}

    assert modes_mapping(column.axis(0), matrix.axis(0)) == {"exact", "almost_exact", "broadcast", "permissive"}
    assert modes_mapping(column.axis(1), matrix.axis(1)) == {"broadcast", "permissive"}
    assert modes_mapping(column.axis(0), total.axis(0)) == {"almost_exact"}


def test_self_mapping_is_refused_on_request():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.add(x, fd.ops.permute(x, [1, 0])))
    idm.IdModel(fd.fusion, build_graphs=True)
    with pytest.raises(RuntimeError, match=r"axes 0 and 1 of T0.* are mapped to each other"):
        idm.IdModel(fd.fusion, allow_self_mapping=False).maybe_build_graph(IdMappingMode.exact)
