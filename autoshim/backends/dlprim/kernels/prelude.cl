// What every kernel's body can use. The template defines GROUP, the size of a work-group, and I, the type of an index.

// Turn off implicit fused multiply-adds, so that rounding does not depend on the driver.
#pragma OPENCL FP_CONTRACT OFF

// Loop over a row's elements, interleaved among its lanes.
#define EACH for (I j = lane; j < length; j += lanes)

// The same for one `part` of a row that is cut into `parts`.
#define EACH_OF_PART for (I j = part * lanes + lane; j < length; j += (I)parts * lanes)

// Reduce `value` across a row's lanes, and give each lane the result. Every work-item of the group must reach this.
#define REDUCE(type, value, COMBINE) { \
    local type *shared = (local type *)scratch + row * lanes; \
    barrier(CLK_LOCAL_MEM_FENCE); \
    shared[lane] = value; \
    for (int reach = lanes / 2; reach > 0; reach /= 2) { \
        barrier(CLK_LOCAL_MEM_FENCE); \
        if (lane < reach) shared[lane] = COMBINE(shared[lane], shared[lane + reach]); \
    } \
    barrier(CLK_LOCAL_MEM_FENCE); \
    value = shared[0]; \
}

// Reading and writing an operand in any dtype. `k` counts elements of memory from the operand's own element.
#define AT(name, k) name##_load(name##_ + name##_place + (k))
#define FOUR_AT(name, k) name##_load4(name##_ + name##_place + (k))
#define IS_ALIGNED(name) ((size_t)name##_ % (4 * sizeof(*name##_)) == 0)
#define SET(name, value) name##_store(name##_ + name##_place, value)
#define SET_AT(name, k, value) name##_store(name##_ + name##_place + (k), value)

#define plain_load(address) (*(address))
#define plain_load4(address) (*(global float4 *)(address))
#define plain_store(address, value) (*(address) = (value))

// These functions are core OpenCL. Only arithmetic in `half` needs an extension.
#define float16_load(address) vload_half(0, (global half *)(address))
#define float16_load4(address) vloada_half4(0, (global half *)(address))
#define float16_store(address, value) vstore_half_rte((float)(value), 0, (global half *)(address))

#define bfloat16_load(address) as_float((uint)*(address) << 16)
#define bfloat16_load4(address) as_float4(convert_uint4(*(global ushort4 *)(address)) << 16)
#define bfloat16_store(address, value) (*(address) = as_uint(to_bfloat16(value)) >> 16)

// The nearest float whose last `bits` are zero, ties to even.
float without_last_bits(float x, int bits) {
    const uint all = as_uint(x);
    return as_float((all + (1 << (bits - 1)) - 1 + (all >> bits & 1)) >> bits << bits);
}

float to_bfloat16(float x) { return x != x ? as_float(0x7FC00000) : without_last_bits(x, 16); }

// Round to float16. Subnormals are rounded by adding 0.5, near which floats have the same spacing as they do.
float to_float16(float x) {
    const float size = fabs(x);
    if (!(size < 65520)) return x * INFINITY;
    return size < 0x1p-14f ? copysign((size + 0.5f) - 0.5f, x) : without_last_bits(x, 13);
}

#define FAIL (*failure = failure_code)

// OpenCL's own `max` and `min` may drop a NaN.
#define MAX(p, q) ((p) > (q) || (p) != (p) ? (p) : (q))
#define MIN(p, q) ((p) < (q) || (p) != (p) ? (p) : (q))
#define SUM(p, q) ((p) + (q))
#define PROD(p, q) ((p) * (q))

// A float's mantissa and exponent, side by side in a long. Products in this form do not overflow on the way.
long split(float x) {
    int exponent;
    const float mantissa = frexp(x, &exponent);
    return as_long((int2)(as_int(mantissa), exponent));
}

float unsplit(long x) { return ldexp(as_float(as_int2(x).x), clamp(as_int2(x).y, -200, 200)); }

long SPLIT_PROD(long p, long q) {
    const int2 a = as_int2(p), b = as_int2(q), product = as_int2(split(as_float(a.x) * as_float(b.x)));
    return as_long((int2)(product.x, add_sat(add_sat(a.y, b.y), product.y)));
}

// The order of `torch.sort`, in which NaN is the greatest.
#define LESS(p, q) ((p) < (q) || ((q) != (q) && (p) == (p)))

float sigmoid(float x) { return 1 / (1 + exp(-x)); }

float softplus(float x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }

// GELU's (1 + tanh(...)) / 2, as a sigmoid. A driver's `tanh` may stop short of 1, which the gradient amplifies.
float gelu_gate(float x) { return sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

float floored_remainder(float x, float y) {
    float rest = fmod(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

// Floor division from the remainder, as in Python, since x / y may be rounded up to a whole number.
float floored_quotient(float x, float y) {
    if (y == 0) return x / y;
    float rest = fmod(x, y), quotient = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));
    if (quotient == 0) return copysign(0.0f, x / y);
    return floor(quotient) + (quotient - floor(quotient) > 0.5f);
}

// The least integer divided by -1 traps on a CPU.
long truncated_quotient(long x, long y) { return y == -1 ? -(ulong)x : x / y; }

long truncated_remainder(long x, long y) { return y == -1 ? 0 : x % y; }

bool rounds_down(long x, long y) { return truncated_remainder(x, y) != 0 && (x < 0) != (y < 0); }

long integer_power(long base, long exponent) {
    if (exponent < 0) return base == 1 ? 1 : base == -1 ? (exponent & 1 ? -1 : 1) : 0;
    ulong result = 1;
    for (ulong square = base; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) result *= square;
    return result;
}

// The driver's `pow` and `log10` may be off in the last bits, which shows when a whole result is truncated.
float float_power(float base, float exponent) {
    const float rough = pow(base, exponent);
    const bool is_whole = base == rint(base) && exponent == rint(exponent) && exponent > 0 && exponent < 64;
    return is_whole && fabs(rough) < 0x1p62f ? (float)integer_power((long)base, (long)exponent) : rough;
}

float common_log(float x) {
    const float rough = log10(x), whole = rint(rough);
    if (!(fabs(rough - whole) < 1e-3f && fabs(whole) <= 38)) return rough;
    const float power = float_power(10, fabs(whole));
    return whole + log1p(whole > 0 ? (x * 0.25f - power * 0.25f) / (power * 0.25f) : fma(x, power, -1)) * M_LOG10E_F;
}

// Newton's method from Winitzki's approximation. Near 1 it works with the complement, which keeps its digits.
float inverse_erf(float x) {
    float size = fabs(x);
    if (size >= 1) return size == 1 ? x * INFINITY : NAN;
    float w = log((1 - size) * (1 + size)), t = 4.3307467f + w / 2, y = sqrt(fmax(sqrt(t * t - w / 0.147f) - t, 0));
    for (int step = 0; step < 3; step++)
        y -= (size < 0.5f ? erf(y) - size : 1 - size - erfc(y)) * exp(y * y) / M_2_SQRTPI_F;
    return copysign(y, x);
}

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): 128 random bits for each element of each op's stream.
uint4 philox(ulong seed, ulong stream, ulong element) {
    uint4 counter = (uint4)(element, element >> 32, stream, stream >> 32);
    uint2 key = (uint2)(seed, seed >> 32);
    for (int turn = 0; turn < 10; turn++, key += (uint2)(0x9E3779B9, 0xBB67AE85))
        counter = (uint4)(mul_hi(0xCD9E8D57u, counter.z) ^ counter.y ^ key.x, 0xCD9E8D57u * counter.z,
                          mul_hi(0xD2511F53u, counter.x) ^ counter.w ^ key.y, 0xD2511F53u * counter.x);
    return counter;
}

// A uniform sample in [0, 1).
float unit_uniform(uint bits) { return (bits >> 8) * 0x1p-24f; }

// An exponential sample, positive and finite. Each half of the range is computed from its own end, for fine tails.
float unit_exponential(uint bits) {
    const float near = ((bits >> 1) + 0.5f) * 0x1p-32f;
    return bits & 1 ? -log(near) : -log1p(-near);
}

// Orders floats as signed integers, with NaN as the greatest.
int order_of(float x) { return x != x ? INT_MAX : as_int(x) ^ (as_int(x) >> 31 & INT_MAX); }
