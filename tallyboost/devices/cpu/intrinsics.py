"""CPU instructions that Numba does not expose. Each takes an array and a flat element index."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tallyboost.devices.cpu._compat import emit_element_pointer

LLVM_INT32, LLVM_INT64 = ir.IntType(32), ir.IntType(64)


@intrinsic
def llvm_prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch element `index` of `array` for reading. `index` may be out of bounds."""

    def emit_prefetch(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        pointer = emit_element_pointer(context, builder, signature, args, ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, *[LLVM_INT32] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], function_type)
        builder.call(function, [pointer, LLVM_INT32(0), LLVM_INT32(3), LLVM_INT32(1)])

    return types.void(array, index), emit_prefetch


@intrinsic
def add_int64_pair(_: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Add `first` and `second` to int64 elements `index` and `index + 1` as one vector."""

    def emit_add(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        vector = ir.VectorType(LLVM_INT64, 2)
        pointer = emit_element_pointer(context, builder, signature, args, vector)
        pair = builder.insert_element(ir.Constant(vector, ir.Undefined), args[2], LLVM_INT32(0))
        pair = builder.insert_element(pair, args[3], LLVM_INT32(1))
        builder.store(builder.add(builder.load(pointer, align=8), pair), pointer, align=8)

    return types.void(array, index, types.int64, types.int64), emit_add


@intrinsic
def atomic_exchange(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Atomically store `value` in int64 element `index` of `array`; return the previous value."""

    def emit_exchange(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        pointer = emit_element_pointer(context, builder, signature, args, LLVM_INT64)
        return builder.atomic_rmw("xchg", pointer, args[2], "seq_cst")

    return types.int64(array, index, types.int64), emit_exchange
