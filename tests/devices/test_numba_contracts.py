"""One test for each private API of Numba and numba-cuda that a `_compat` module uses."""

import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock

import numba
import numpy as np
import pytest
from numba import types

import tallyboost as tb
from tallyboost.devices.cpu import _compat
from tallyboost.devices.cpu._compat import call_address
from tallyboost.devices.cpu.intrinsics import add_int64_pair, atomic_exchange
from tallyboost.devices.cuda import _compat as cuda_compat
from tallyboost.devices.kernel import flatten_arguments, get_argument_types, observe_first_compile
from tallyboost.devices.primitives import iter_thread_items, kernel

needs_numba_cuda = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs numba-cuda")
VECTOR_TYPE = types.int64[::1]


class Fill(NamedTuple):
    output: np.ndarray
    value: float


@kernel
def fill_values(span, fill):
    for index in iter_thread_items(span):
        fill.output[index] = fill.value


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (_compat.NO_C_WRAPPER, r"define .*@cfunc\."),
        (_compat.NO_PYTHON_WRAPPER, r"define .*@_ZN7cpython"),
        (_compat.NO_REFERENCE_COUNTS, r"call void @NRT_(in|de)cref"),
    ],
)
def test_undocumented_option_removes_its_code(options, pattern):
    def compile_to_llvm(**options):
        dispatcher = numba.njit((VECTOR_TYPE,), **options)(lambda values: len(values))
        return dispatcher.inspect_llvm((VECTOR_TYPE,))

    assert re.search(pattern, compile_to_llvm())
    assert not re.search(pattern, compile_to_llvm(**options))


def test_call_by_address_passes_arguments_and_propagates_exceptions():
    @numba.njit
    def store_span(span, output, offset):
        if offset < 0:
            raise ValueError("negative offset")
        output[0], output[1], output[2] = span[0] + offset, span[1], span[2]

    @numba.njit
    def call_kernel(address, args):
        call_address(address, (1, 2, 3), args)

    signature = _compat.WORK_RANGE_TYPE, VECTOR_TYPE, types.int64
    address, output = _compat.compile_to_address(store_span, signature), np.zeros(3, np.int64)
    call_kernel(address, (output, 10))
    assert output.tolist() == [11, 2, 3]
    with pytest.raises(ValueError, match="negative offset"):
        call_kernel(address, (output, -1))


def test_element_pointer_takes_a_flat_index_of_any_integer_type():
    @numba.njit
    def update_elements(matrix):
        add_int64_pair(matrix, np.uint8(3), 10, 20)
        return atomic_exchange(matrix, np.int32(1), -1)

    matrix = np.arange(6).reshape(2, 3)
    assert update_elements(matrix) == 1 and matrix.tolist() == [[0, -1, 2], [13, 24, 5]]


@needs_numba_cuda
def test_kernel_is_compiled_once_and_then_loaded_from_the_disk_cache(monkeypatch, tmp_path):
    from numba.cuda.codegen import CUDACodeLibrary

    from tallyboost.devices.cuda.compiler import load_kernel

    context = SimpleNamespace(device=SimpleNamespace(compute_capability=(9, 0), id=0))
    monkeypatch.setattr("numba.cuda.cudadrv.devices.get_context", lambda *_: context)
    monkeypatch.setattr("numba.cuda.api.current_context", lambda *_: context)
    monkeypatch.setattr("numba.cuda.core.config.CACHE_DIR", str(tmp_path))
    # Only the driver calls are replaced: "loading" returns the PTX.
    monkeypatch.setattr("numba.cuda.dispatcher._Kernel.bind", lambda self: None)
    monkeypatch.setattr(CUDACodeLibrary, "get_cufunc", CUDACodeLibrary.get_asm_str)
    flat_kernel, args = flatten_arguments(fill_values, (9, Fill(np.zeros(9), 0.5)))

    def load_ptx():
        compilations = []
        with observe_first_compile(lambda: compilations.append(1)):
            ptx = load_kernel.__wrapped__(flat_kernel, get_argument_types(args), 256, 0, 0)
        return ptx, len(compilations)

    ptx, compilation_count = load_ptx()
    assert compilation_count == 1 and ".maxntid 256" in ptx and any(tmp_path.rglob("*.nbc"))
    assert load_ptx() == (ptx, 0)


@needs_numba_cuda
def test_loaded_function_exposes_its_core_kernel():
    from numba.cuda.cudadrv.driver import CudaPythonFunction

    core_kernel = Mock()
    function = CudaPythonFunction(None, core_kernel, "name")
    assert cuda_compat.get_core_kernel(function) is core_kernel


@needs_numba_cuda
def test_marshalled_array_matches_the_data_model():
    from numba.cuda.descriptor import cuda_target

    from tallyboost.devices.cuda.primitives import types

    pointer = SimpleNamespace(ptr=4096)
    array = SimpleNamespace(size=15, itemsize=4, data=pointer, shape=(3, 5), strides=(20, 4))
    fields = {"meminfo": [0], "parent": [0], "nitems": [15], "itemsize": [4], "data": [4096]}
    fields |= {"shape": [3, 5], "strides": [20, 4]}
    context, array_type = cuda_target.target_context, types.float32[:, ::1]
    expected = [v for name in context.data_model_manager[array_type]._fields for v in fields[name]]
    assert cuda_compat.marshal_arguments((array, 0.5), SimpleNamespace) == [*expected, 0.5]
    assert len(context.get_arg_packer([array_type]).argument_types) == len(expected)


def test_only_compat_modules_use_private_apis():
    pattern = re.compile(
        r"numba\.core(?! import event)|\b_nrt\b|no_c\w+_wrapper|call_conv|fndesc|\.overloads\b"
        r"|make_array|_load_overload|_codelibrary|targetctx"
    )
    paths = Path(tb.__file__).parent.rglob("*.py")
    assert {path.name for path in paths if pattern.search(path.read_text())} == {"_compat.py"}
