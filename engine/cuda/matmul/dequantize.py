"""Dequantises `Planes` in a Triton kernel's registers.

The weights are computed from loads and constants only. If they also depended on a range or a scalar, Triton
would dequantise them in one layout and then move them between threads into the tensor cores' layout.
"""

import triton
import triton.language as tl

from engine.cuda.matmul import repacking

STEP = tl.constexpr(repacking.STEP)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _addresses(
    plane: tl.tensor, step: tl.tensor, column: tl.tensor, outputs: int, COUNT: tl.constexpr
) -> tl.tensor:
    return (
        plane
        + tl.cast(step, tl.int64) * outputs * COUNT
        + (column[:, None] * COUNT + tl.arange(0, COUNT)[None, :])
    )


@triton.jit
def _fields(words: tl.tensor, BITS: tl.constexpr, ONES: tl.constexpr = 0) -> tl.tensor:
    """Unpacks words into [columns, STEP / 2] pairs of integers, the lowest field of every word first.

    The bits of `ONES` are set in each pair.
    """
    for level in tl.static_range(4):
        if 1 << level >= BITS and words.shape[1] < STEP // 2:
            both = tl.permute(tl.join(words, words >> (1 << level)), 0, 2, 1)
            words = tl.reshape(both, [words.shape[0], 2 * words.shape[1]])
    MASK: tl.constexpr = ((1 << BITS) - 1) * 0x10001
    if _INTERPRETED or ONES == 0:
        pairs = words & MASK | ONES
    else:  # The assembler would make two instructions of this, since one can hold only one constant.
        operands = [words, tl.full([1, 1], MASK, tl.int32), tl.full([1, 1], ONES, tl.int32)]
        pairs = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1
        )
    return pairs


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    both = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(both, [pairs.shape[0], 2 * pairs.shape[1]])


@triton.jit
def _float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.constexpr_function
def _base(bits: int, dtype: tl.dtype) -> int:
    """Conversion is slow, so an integer of this many bits is set into the mantissa of this power of two.

    The result is 0 if the mantissa has no room, or if the type is float32.
    """
    return 1024 if dtype == tl.float16 else 128 if dtype == tl.bfloat16 and bits < 8 else 0


@triton.jit
def _plus_base(pairs: tl.tensor, BASE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns `number + BASE` exactly, from pairs that have the bits of `BASE` set."""
    return _halves(pairs).to(DTYPE, bitcast=BASE > 0)


@triton.jit
def _centred(pairs: tl.tensor, ZERO: tl.constexpr, BASE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns `number - ZERO` exactly."""
    if tl.bfloat16 == DTYPE and BASE == 0:
        # bfloat16 has room for seven bits, and the eighth says whether to subtract 128 or 256.
        rest = _halves(pairs & 0x007F007F | 0x43004300).to(DTYPE, bitcast=True)
        centred = rest - _halves(pairs & 0x00800080 ^ 0x43804380).to(DTYPE, bitcast=True)
    else:
        centred = _plus_base(pairs, BASE, DTYPE) - (BASE + ZERO)
    return centred


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Uses packed PTX, since the assembler's own pairing of 16-bit numbers adds two needless swaps."""
    if _INTERPRETED or a.dtype == tl.float32:
        result = a * b + c
    else:
        CODE: tl.constexpr = (
            "fma.rn.f16x2 $0, $1, $2, $3;" if a.dtype == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
        )
        result = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    return result


@triton.jit
def _small_floats(
    pairs: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns the values of floats of this many `BITS`, exactly. Their fields are set into 16-bit floats."""
    SIZE: tl.constexpr = (1 << BITS - 1) - 1
    BIAS: tl.constexpr = (1 << BITS - 2 - MANTISSA) - 1
    signs = (pairs & (SIZE + 1) * 0x10001) << 16 - BITS
    if tl.bfloat16 == DTYPE:
        small = _halves((pairs & SIZE * 0x10001) << 7 - MANTISSA | signs).to(DTYPE, bitcast=True)
        values = small * tl.full([1, 1], 2.0 ** (127 - BIAS), DTYPE)
    else:
        small = _halves((pairs & SIZE * 0x10001) << 10 - MANTISSA | signs).to(tl.float16, bitcast=True)
        values = small.to(DTYPE) * tl.full([1, 1], 2.0 ** (15 - BIAS), DTYPE)
    return values


@triton.jit
def _published(
    pairs: tl.tensor, words: tl.tensor, CODING: tl.constexpr, BASE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns the [columns, groups, inputs] weights of the types in `encodings.py`."""
    COLUMNS: tl.constexpr = pairs.shape[0]
    GROUPS: tl.constexpr = STEP // CODING.group
    if CODING.numbers == "int4":
        levels = tl.reshape(_plus_base(pairs, BASE, DTYPE), [COLUMNS, GROUPS, CODING.group])
        numbers, scale_bits = levels - ((words & 255) + BASE).to(DTYPE)[:, :, None], words & -256
    elif CODING.numbers == "e4m3":
        numbers, scale_bits = tl.reshape(_small_floats(pairs, 8, 3, DTYPE), [COLUMNS, 1, STEP]), words
    else:
        numbers = tl.reshape(_small_floats(pairs, 4, 1, DTYPE), [COLUMNS, GROUPS, CODING.group])
        halves = tl.join(words, words >> 16)
        scale_bits = (tl.reshape(tl.join(halves, halves >> 8), [COLUMNS, GROUPS]) & 255) << 23
    return numbers * scale_bits.to(tl.float32, bitcast=True).to(DTYPE)[:, :, None]


@triton.jit
def dequantize(
    matrix: tl.tensor,
    step: tl.tensor,
    column: tl.tensor,
    outputs: int,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Dequantises one step into [columns, STEP] weights. Loads are unmasked, so every column must exist."""
    low, high, scales, factors = matrix
    COLUMNS: tl.constexpr = column.shape[0]
    GROUPS: tl.constexpr = STEP // CODING.group
    IS_INTEGER: tl.constexpr = CODING.numbers == "" or CODING.numbers == "int4"
    BASE: tl.constexpr = _base(CODING.low_bits + CODING.high_bits, DTYPE) if IS_INTEGER else 0
    BASE_BITS: tl.constexpr = 0x64006400 if BASE == 1024 else 0x43004300 if BASE == 128 else 0
    low_words = tl.load(_addresses(low, step, column, outputs, 4 * CODING.low_bits))
    pairs = _fields(low_words, CODING.low_bits, BASE_BITS)
    if CODING.high_bits == 1:
        shared = _addresses(high, step // 2, column, outputs, 8)
        parity = tl.full(shared.shape, step % 2, tl.int32)
        even, odd = tl.load(shared, parity == 0, other=0), tl.load(shared, parity == 1, other=0)
        pairs |= _fields(even | odd >> 8, 1) << 4
    elif CODING.high_bits == 2:
        pairs |= _fields(tl.load(_addresses(high, step, column, outputs, 8)), 2) << 4
    words = tl.load(_addresses(scales, step, column, outputs, CODING.scale_words))
    if CODING.numbers == "":
        numbers = tl.reshape(_centred(pairs, CODING.zero, BASE, DTYPE), [COLUMNS, GROUPS, CODING.group])
        own = tl.join(words, words >> 16)
        if GROUPS == 8:
            own = tl.join(own, own >> 8)
        own = tl.reshape(own, [COLUMNS, GROUPS])
        if CODING.factored:
            factor = tl.load(_addresses(factors, step // 2, column, outputs, 1))
            scale = (own << 24 >> 24).to(tl.float32) * _float16(factor)
        else:
            scale = _float16(own)
        if CODING.zero == 0:
            offset = (own >> 8 & 255).to(tl.float32) * -_float16(factor >> 16)
            weights = _multiply_add(numbers, scale.to(DTYPE)[:, :, None], offset.to(DTYPE)[:, :, None])
        else:
            weights = numbers * scale.to(DTYPE)[:, :, None]
    else:
        weights = _published(pairs, words, CODING, BASE, DTYPE)
    return tl.reshape(weights, [COLUMNS, STEP])
