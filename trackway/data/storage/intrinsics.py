"""Machine operations that numba has no words for. They check no bounds: their callers must."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE = 64
LANES = 32

_BYTE_POINTER = ir.IntType(8).as_pointer()


@intrinsic
def pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _BYTE_POINTER)

    return types.voidptr(types.intp), generate


@intrinsic
def copy_bytes(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        addresses = [builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *addresses, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading a cache line. It never faults."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, every_level, as_data = word(0), word(3), word(1)
        builder.call(
            function,
            [builder.inttoptr(arguments[0], _BYTE_POINTER), for_reading, every_level, as_data],
        )

    return types.void(types.intp), generate


@intrinsic
def blend(typing_context: Any, target: Any, first: Any, second: Any, weights: Any) -> Any:
    """Write `LANES` bytes of first + (second - first) * weight / 256. Weights are uint16."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        narrow, wide = (ir.VectorType(ir.IntType(bits), LANES) for bits in (8, 16))
        kinds = (narrow, narrow, narrow, wide)
        target, *sources = (
            builder.inttoptr(a, k.as_pointer()) for a, k in zip(arguments, kinds, strict=True)
        )
        first, second, weights = (builder.load(source, align=1) for source in sources)
        first, second = builder.zext(first, wide), builder.zext(second, wide)
        eight, half = (ir.Constant(wide, [value] * LANES) for value in (8, 128))
        # The difference may wrap around, but the sum is back within 16 bits.
        total = builder.add(
            builder.shl(first, eight), builder.mul(builder.sub(second, first), weights)
        )
        builder.store(
            builder.trunc(builder.lshr(builder.add(total, half), eight), narrow), target, align=1
        )

    return types.void(types.intp, types.intp, types.intp, types.intp), generate


@intrinsic
def symbol_address(typing_context: Any, name: Any) -> Any:
    """The address of a named symbol. Unlike a constant, it is looked up anew in cached code."""
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        symbol = builder.module.globals.get(name.literal_value) or ir.GlobalVariable(
            builder.module, ir.IntType(8), name.literal_value
        )
        return builder.ptrtoint(symbol, context.get_value_type(types.intp))

    return types.intp(name), generate
