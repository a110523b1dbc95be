import numpy as np
import pytest

from tallyboost.devices.cpu.device import CpuDevice
from tallyboost.devices.math import exp_clamped
from tallyboost.devices.primitives import iter_thread_items, kernel

SCALE, OFFSET, UNUSED_FLAG = 1, 0, False


@kernel
def write_affine(span, output):
    for index in iter_thread_items(span):
        output[index] = SCALE * index + OFFSET


@kernel
def write_exponential(span, output):
    for index in iter_thread_items(span):
        output[index] = exp_clamped(np.float32(index))


def run_kernel(kernel):
    output = np.zeros(3)
    with CpuDevice() as device:
        device.run_kernel(kernel, 3, output)
    return output.tolist()


def test_chained_calls_keep_earlier_values_and_the_last_value_wins():
    chained = write_affine.specialize(SCALE=2, OFFSET=5).specialize(OFFSET=10)
    assert run_kernel(chained) == [10, 12, 14]


def test_misspelled_name_is_rejected():
    with pytest.raises(TypeError, match=r"write_affine.*\['SCAEL'\]"):
        write_affine.specialize(SCAEL=2, OFFSET=1)


def test_global_of_a_callee_is_accepted_only_if_the_callee_is_reachable():
    assert run_kernel(write_exponential.specialize(MAX_EXP_ARGUMENT=0)) == [1, 1, 1]
    with pytest.raises(TypeError, match="MAX_EXP_ARGUMENT"):
        write_affine.specialize(MAX_EXP_ARGUMENT=0)
    write_affine.specialize(iter_thread_items=exp_clamped, MAX_EXP_ARGUMENT=0)


def test_shared_flag_need_not_be_read():
    assert run_kernel(write_affine.specialize(UNUSED_FLAG=True)) == [0, 1, 2]
