import pickle

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.actor import Extent, IntRanges, Point, ValueMesh


def grid(**sizes):
    extent = Extent(sizes, sizes.values())
    return ValueMesh(extent, list(range(extent.nelements)))


@given(st.data())
def test_slices_of_slices_agree_with_numpy(data):
    mesh, array = grid(a=4, b=3, c=6), numpy.arange(72).reshape(4, 3, 6)
    for _ in range(2):
        picks = {
            label: data.draw(
                st.integers(0, size - 1) | st.slices(size).filter(lambda s, n=size: range(n)[s])
            )
            for label, size in mesh.sizes.items()
        }
        mesh, array = mesh.slice(**picks), numpy.array(array[tuple(picks.values())])
        assert tuple(mesh.extent.sizes) == array.shape
        assert mesh.values() == array.ravel().tolist() == [mesh.get(r) for r in range(len(mesh))]
        assert pickle.loads(pickle.dumps(mesh)).items() == mesh.items()


def test_reshaping_keeps_the_order():
    mesh = grid(hosts=2, gpus=6).split(gpus=("dp", "tp"), tp=2).rename(hosts="pp")
    assert mesh.sizes == {"pp": 2, "dp": 3, "tp": 2}
    assert mesh.item(pp=1, dp=2, tp=0) == 10
    assert mesh.slice(pp=1).flatten("rank").values() == [6, 7, 8, 9, 10, 11]
    assert (mesh.size(["dp", "tp"]), len(mesh)) == (6, 12)
    assert str(Point(1, Extent(["hosts", "gpus"], [1, 2]))) == "{'hosts': 0/1, 'gpus': 1/2}"


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (ValueError, lambda m: m.split(gpus=("a", "b"), b=4)),
        (ValueError, lambda m: m.split(gpus=("a", "b"), b=0)),
        (ValueError, lambda m: m.split(gpus=("a", "b"))),
        (ValueError, lambda m: m.split(gpus=("hosts", "b"), b=2)),
        (ValueError, lambda m: m.split(gpus=("a", "b"), b=2, c=1)),
        (ValueError, lambda m: m.rename(gpus="hosts")),
        (ValueError, lambda m: m.slice(gpus=slice(0, 2)).flatten("rank")),
        (IndexError, lambda m: m.slice(gpus=-1)),
        (TypeError, lambda m: m.slice(cpus=0)),
        (KeyError, lambda m: m.size("cpus")),
        (KeyError, lambda m: m.item(hosts=0)),
    ],
)
def test_bad_shapes_are_refused(error, misuse):
    with pytest.raises(error):
        misuse(grid(hosts=2, gpus=6))


@given(st.lists(st.integers(0, 9)))
def test_consecutive_numbers_survive_a_message(numbers):
    assert [*pickle.loads(pickle.dumps(IntRanges(numbers)))] == numbers
