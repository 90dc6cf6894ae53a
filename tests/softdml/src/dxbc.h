// What the C from dxbc2so.py calls. It includes no system header, to compile quickly.

typedef unsigned u32;
typedef unsigned long u64;

typedef struct {  // View in views.h
  void *address;
  u64 bytes, texel;
} View;

u32 softdml_load(const View *, u32 element, u32 channel);
void softdml_store(const View *, u32 element, u32 x, u32 y, u32 z, u32 w);
void softdml_barrier(void);
float softdml_sin(float), softdml_cos(float);
extern const int softdml_reciprocal;

static float divide(float a, float b) { return softdml_reciprocal ? a * (1 / b) : a / b; }

// A register holds bits. These read them as a float or a double, and back.
// clang-format off
typedef union { u32 bits; float value; } Float;
typedef union { u32 words[2]; double value; } Double;
// clang-format on
#define F(x) ((Float)(u32)(x)).value
#define BITS(x) ((Float)(float)(x)).bits
#define D(low, high) (Double){{low, high}}.value

static u32 word_of(double x, int i) { return ((Double)x).words[i]; }

// An array has one spare element at its end, where every stray index lands.
#define AT(array, i) array[(u32)(i) < sizeof array / 4 ? (u32)(i) : sizeof array / 4 - 1]

// Out of bounds, Direct3D reads zeros and drops writes.
static u32 load(const View *v, u64 at) { return at + 4 <= v->bytes ? *(u32 *)((char *)v->address + at) : 0; }

static void store(const View *v, u64 at, u32 x) {
  if (at + 4 <= v->bytes) *(u32 *)((char *)v->address + at) = x;
}

// NaN gives 0, and other values are clamped.
static double saturate(double x) { return x > 0 ? x < 1 ? x : 1 : 0; }

static u32 to_u(double x) { return x > 0 ? x < 4294967295.0 ? (u32)x : ~0u : 0; }

static int to_i(double x) { return x != x ? 0 : x <= -2147483648.0 ? 1u << 31 : x < 2147483647.0 ? (int)x : ~0u >> 1; }

typedef float Floats __attribute__((vector_size(16)));
typedef short Halves __attribute__((vector_size(16)));

static u32 to_half(float x) { return (unsigned short)__builtin_ia32_vcvtps2ph((Floats){x}, 0)[0]; }

static float from_half(u32 x) { return __builtin_ia32_vcvtph2ps((Halves){x})[0]; }

static u32 low_bits(u32 width) { return (1u << (width & 31)) - 1; }

static int ibfe(u32 width, u32 at, int x) {
  u32 spare = -width & 31;
  return spare ? (int)((u32)(x >> (at & 31)) << spare) >> spare : 0;
}

static u32 bfi(u32 width, u32 at, u32 x, u32 base) {
  u32 field = low_bits(width) << (at & 31);
  return x << (at & 31) & field | base & ~field;
}
