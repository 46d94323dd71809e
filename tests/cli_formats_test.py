"""The C++ readers and writers of .npy and DLPack, against NumPy itself."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
from conftest import BUILT

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
VERSIONED, USED_VERSIONED = b"dltensor_versioned", b"used_dltensor_versioned"
UNVERSIONED, USED_UNVERSIONED = b"dltensor", b"used_dltensor"


def python_function(name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


pointer, text = ctypes.c_void_p, ctypes.c_char_p
new_capsule = python_function("PyCapsule_New", ctypes.py_object, pointer, text, pointer)
open_capsule = python_function("PyCapsule_GetPointer", pointer, ctypes.py_object, text)
rename_capsule = python_function("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, text)


class Exported:
    """A tensor from C++, as numpy.from_dlpack wants it."""

    def __init__(self, managed, name):
        self.capsule = new_capsule(managed, name, None)

    def __dlpack__(self, **_):
        return self.capsule


class Bridge:
    def __init__(self):
        self.library = ctypes.PyDLL(str(BUILT / "client/formats/libnumpy_bridge.so"))
        self.library.LastError.restype = text

    def call(self, function, argument, name):
        function.restype = pointer
        if managed := function(argument):
            return np.from_dlpack(Exported(managed, name))
        raise ValueError(self.library.LastError().decode())

    def load(self, path):
        return self.call(self.library.Load, bytes(path), VERSIONED)

    def through_tensor(self, array, versioned=True):
        capsule = array.__dlpack__(max_version=(1, 0) if versioned else None)
        name, used = (VERSIONED, USED_VERSIONED) if versioned else (UNVERSIONED, USED_UNVERSIONED)
        managed = pointer(open_capsule(capsule, name))
        rename_capsule(capsule, used)
        function = self.library["ThroughTensor" if versioned else "ThroughTensorUnversioned"]
        return self.call(function, managed, name)


@pytest.fixture(scope="module")
def bridge():
    return Bridge()


def sample(dtype, shape):
    random = np.random.default_rng(0)
    values = random.integers(0, 2 if dtype == "?" else 100, shape)
    return np.asarray(values + 1j * values**2 if dtype.startswith("c") else values, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_npy_loads_in_every_format_byte_order_and_layout(bridge, tmp_path, dtype):
    for shape in [(), (0,), (3, 0, 2), (5,), (2, 3, 4), (3, 1, 2, 1)]:
        array = sample(dtype, shape)
        for version, byte_order, layout in [
            (1, "<", "C"),
            (1, ">", "F"),
            (2, "<", "F"),
            (3, ">", "C"),
        ]:
            with open(tmp_path / "a.npy", "wb") as file:
                stored = array.astype(array.dtype.newbyteorder(byte_order), order=layout)
                np.lib.format.write_array(file, stored, (version, 0))
            np.testing.assert_array_equal(bridge.load(tmp_path / "a.npy"), array, strict=True)


def test_npy_in_fortran_order_loads_across_its_staging_buffer(bridge, tmp_path):
    array = np.arange(700 * 31 * 37, dtype=np.int32).reshape(700, 31, 37)
    np.save(tmp_path / "a.npy", np.asfortranarray(array))
    np.testing.assert_array_equal(bridge.load(tmp_path / "a.npy"), array)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{}, None]), "Python objects"),
        (np.array(["a"]), "strings"),
        (np.array(["2020-01-01"], "M8[D]"), "dates"),
        (np.zeros(2, [("x", "f4"), ("\N{GREEK SMALL LETTER PI}", "i4")]), "structured"),
        (np.zeros(2, np.longdouble), "astype"),
    ],
)
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_npy_of_a_type_that_xla_lacks_is_refused_by_name(bridge, tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=f"a.npy.*{cause}"):
        bridge.load(tmp_path / "a.npy")


def test_npz_is_refused_with_advice(bridge, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(2))
    with pytest.raises(ValueError, match="unzip"):
        bridge.load(tmp_path / "a.npz")


@pytest.mark.parametrize("versioned", [True, False])
def test_dlpack_shares_dense_arrays_both_ways(bridge, versioned):
    for dtype in DTYPES:
        for shape in [(), (4,), (2, 1, 3)]:
            array = sample(dtype, shape)
            back = bridge.through_tensor(array, versioned)
            np.testing.assert_array_equal(back, array, strict=True)
            assert back.ctypes.data == array.ctypes.data
            assert not back.flags.writeable


def test_dlpack_gathers_strided_arrays(bridge):
    base = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
    unaligned = np.frombuffer(b"x" + base.tobytes(), np.float32, offset=1)
    views = [
        base.T,
        base[::-1, 1::2, ::-3],
        base[1:, 2],
        base[:0],
        np.broadcast_to(base[0, 0], (3, 6)),
    ]
    for view in [*views, unaligned]:
        back = bridge.through_tensor(view)
        np.testing.assert_array_equal(back, view, strict=True)
        assert back.flags.c_contiguous and back.flags.aligned


def test_dlpack_keeps_the_source_alive_as_long_as_its_last_user(bridge):
    array = np.arange(1000)
    source = weakref.ref(array)
    back = bridge.through_tensor(array)
    del array
    gc.collect()
    assert source() is not None and back.sum() == 499500
    del back
    gc.collect()
    assert source() is None
