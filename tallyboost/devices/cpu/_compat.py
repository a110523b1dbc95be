"""Every use of Numba's private APIs. tests/devices/test_numba_contracts.py tests each one."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WORK_RANGE_TYPE = types.UniTuple(types.int64, 3)

# Undocumented options of `numba.njit`. Omitting a wrapper saves its compilation time.
NO_C_WRAPPER = {"no_cfunc_wrapper": True}
NO_PYTHON_WRAPPER = {"no_cpython_wrapper": True}
NO_REFERENCE_COUNTS = {"_nrt": False}


def compile_to_address(dispatcher: Any, signature: tuple[types.Type, ...]) -> int:
    """Compile `dispatcher`, which must return None, for `signature`; return the code's address."""
    dispatcher.compile(signature)
    result = dispatcher.overloads[signature]
    assert result.signature.return_type == types.none
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


@intrinsic
def call_address(_: Any, address: types.Type, span: types.Type, args: types.BaseTuple) -> Any:
    """Call the kernel at `address` with `(span, *args)`, and propagate its exception."""
    parameter_types = WORK_RANGE_TYPE, *args

    def emit_call(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        convention = context.call_conv
        function_type = convention.get_function_type(types.none, parameter_types)
        function = builder.inttoptr(values[0], function_type.as_pointer())
        operands = values[1], *cgutils.unpack_tuple(builder, values[2])
        status, _ = convention.call_function(
            builder, function, types.none, parameter_types, operands
        )
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)

    return types.void(types.intp, WORK_RANGE_TYPE, args), emit_call


def emit_element_pointer(
    context: Any, builder: ir.IRBuilder, signature: Any, args: Any, pointee: ir.Type
) -> ir.Value:
    """Emit a `pointee` pointer to the element at flat index `args[1]` of the array `args[0]`."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    index = context.cast(builder, args[1], signature.args[1], types.int64)
    return builder.bitcast(builder.gep(array.data, [index]), pointee.as_pointer())
