// What the generated kernels call, and the function that runs them. The library's headers would take longer to compile.
#include <stdint.h>

#define INLINE inline __attribute__((always_inline))
#define VECTOR _Pragma("omp simd")
#define UNROLLED _Pragma("GCC unroll 16")
#define INFINITE __builtin_inff()

enum Fault { NONE, INDEX, DIVISION };
static Fault fault;

template <class To, class From> static INLINE To bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T> static INLINE T chosen(bool is_first, T first, T second) { return is_first ? first : second; }
static INLINE float chosen(bool is_first, float first, float second) {
  const int32_t mask = -int32_t(is_first);
  return bits<float>((bits<int32_t>(first) & mask) | (bits<int32_t>(second) & ~mask));
}

// How an element lies in memory, how it is read and written, and what another type's value becomes.
template <class T> struct Type {
  using Stored = T;
  static INLINE T read(T x) { return x; }
  static INLINE T written(T x) { return x; }
  template <class From> static INLINE T of(From x) { return T(x); }
  static INLINE T of(bool x) { return chosen(x, T(1), T(0)); }
};
struct Bool : Type<bool> {
  using Stored = uint8_t;
  template <class From> static INLINE bool of(From x) { return x != 0; }
};
// Floats of 16 bits are held as floats. Both kinds round to the nearest, and ties to even.
struct Bfloat {
  using Stored = uint16_t;
  static INLINE float read(uint32_t x) { return bits<float>(x << 16); }
  static INLINE uint32_t written(float rounded) { return bits<uint32_t>(rounded) >> 16; }
  static INLINE float of(float x) {
    const uint32_t all = bits<uint32_t>(x);
    return bits<float>(((all + 0x7fff + (all >> 16 & 1)) & 0xffff0000) | (x != x ? 0x7fc00000 : 0));
  }
};
struct Half {
  using Stored = uint16_t;
  static INLINE float read(uint32_t x) {
    const int32_t size = x & 0x7fff, normal = (size << 13) + ((size < 0x7c00 ? 112 : 224) << 23);
    return bits<float>((x & 0x8000) << 16 | bits<uint32_t>(chosen(size < 0x400, size * 0x1p-24f, bits<float>(normal))));
  }
  static INLINE uint32_t written(float x) {
    const int32_t all = bits<int32_t>(x), size = all & 0x7fffffff;
    const int32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const int32_t tiny = bits<int32_t>(bits<float>(size) + 0.5f) & 0x7ff;  // The sum's last place is 2^-24.
    const int32_t rest = size < 113 << 23 ? tiny : normal < 0x7c00 ? normal : 0x7c00;
    return (all >> 16 & 0x8000) | (size > 0x7f800000 ? 0x7e00 : rest);
  }
  static INLINE float of(float x) { return read(written(x)); }
};

static INLINE int64_t checked(int64_t index, int64_t size) {
  if (__builtin_expect(uint64_t(index) < uint64_t(size), 1)) return index;
  fault = INDEX;
  return 0;
}

// Functions of floats have no branches and no calls, so that they run a vector at a time. All pass NaN on.
template <class T> static INLINE T maximum_of(T a, T b) { return chosen((a > b) | (a != a), a, b); }
template <class T> static INLINE T minimum_of(T a, T b) { return chosen((a < b) | (a != a), a, b); }
template <class T> static INLINE T sign_of(T x) { return (x > 0 ? T(1) : T(0)) - (x < 0 ? T(1) : T(0)); }
template <class T> static INLINE T abs_of(T x) { return x < 0 ? -x : x; }
template <class T> static INLINE T floor_of(T x) { return x; }
template <class T> static INLINE T ceil_of(T x) { return x; }
template <class T> static INLINE T round_of(T x) { return x; }
#define OF_DOUBLE(name, builtin) static INLINE double name##_of(double x) { return __builtin_##builtin(x); }
#define OF_BOTH(name, builtin) OF_DOUBLE(name, builtin) static INLINE float name##_of(float x) { return __builtin_##builtin##f(x); }
OF_BOTH(abs, fabs) OF_BOTH(sqrt, sqrt) OF_BOTH(floor, floor) OF_BOTH(ceil, ceil) OF_BOTH(round, nearbyint)
OF_DOUBLE(exp, exp) OF_DOUBLE(expm1, expm1) OF_DOUBLE(log, log) OF_DOUBLE(log1p, log1p)
OF_DOUBLE(tanh, tanh) OF_DOUBLE(sin, sin) OF_DOUBLE(cos, cos)
static INLINE float pow_of(float x, float y) { return __builtin_powf(x, y); }
static INLINE double pow_of(double x, double y) { return __builtin_pow(x, y); }

// Unlike a clamp between two constants, this leaves the compiler no special cases to branch to.
static INLINE float within(float x, float limit) {
  const int32_t all = bits<int32_t>(x), size = all & 0x7fffffff, most = bits<int32_t>(limit);
  return bits<float>((all ^ size) | (size < most ? size : most) | (size > 0x7f800000 ? size : 0));
}
// Taylor's series, for sizes up to log(2) / 2.
static INLINE float small_expm1(float r) {
  return r + r * r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f))))));
}
// exp(x) = 2^n exp(r). Adding 1.5 * 2^23 rounds to an integer, and two factors reach both 0 and infinity.
static INLINE float exp_of(float x) {
  x = within(x, 105);
  const float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  const int32_t power = bits<int32_t>(shifted) - 0x4b400000, part = power >> 1;
  const float r = x - n * 0x1.62e4p-1f - n * 1.42860677e-6f;
  return (1 + small_expm1(r)) * bits<float>((part + 127) << 23) * bits<float>((power - part + 127) << 23);
}
static INLINE float expm1_of(float x) { return chosen(abs_of(x) < 0.34f, small_expm1(x), exp_of(x) - 1); }
// x = 2^n m, with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
static INLINE float log_of(float x) {
  const bool is_tiny = x < 0x1p-126f;
  const int32_t all = bits<int32_t>(chosen(is_tiny, x * 0x1p23f, x)), power = (all - 0x3f3504f3) >> 23;
  const float m = bits<float>(all - (power << 23)), s = (m - 1) / (m + 1), t = s * s;
  const float near = s * (2 + t * (2 / 3.f + t * (2 / 5.f + t * (2 / 7.f + t * (2 / 9.f)))));
  const float special = chosen(x == 0, -INFINITE, chosen(x < 0, __builtin_nanf(""), x));
  return chosen((x > 0) & (x < INFINITE), near + (power - chosen(is_tiny, 23.f, 0.f)) * 0.693147181f, special);
}
static INLINE float log1p_of(float x) {
  const float sum = 1 + x;
  return chosen((sum == 1) | (x == INFINITE), x, log_of(sum) * (x / (sum - 1)));
}
// x P(x^2) / Q(x^2), fitted for the least relative error up to 8. It is off by at most 3.1e-7.
static INLINE float tanh_of(float x) {
  const float s = x * x;
  const float p = 1 + s * (0.134467921f + s * (0.00357430945f + s * (2.19390585e-05f + s * 1.52923639e-08f)));
  const float q = 1 + s * (0.467801214f + s * (0.0261747892f + s * (0.00034157122f + s * 8.54765603e-07f)));
  const float near = x * p / q;
  return chosen((s >= 64) | (abs_of(near) > 1), __builtin_copysignf(1, x), near);
}
// In double precision, taking whole half turns off loses nothing that a float holds, up to about 1e8.
static INLINE float sine(double x) {
  const double shifted = x * 0.3183098861837907 + 0x1.8p52, r = x - (shifted - 0x1.8p52) * 3.141592653589793, s = r * r;
  const double tail = 1 / 362880. + s * (-1 / 39916800. + s * (1 / 6227020800.));
  const double near = r * (1 + s * (-1 / 6. + s * (1 / 120. + s * (-1 / 5040. + s * tail))));
  return within(float(bits<double>(bits<uint64_t>(near) ^ bits<uint64_t>(shifted) << 63)), 1);
}
static INLINE float sin_of(float x) { return sine(x); }
static INLINE float cos_of(float x) { return sine(1.5707963267948966 + x); }
template <class T> static INLINE T sigmoid_of(T x) { return 1 / (1 + exp_of(-x)); }

// As in Python, a remainder has the divisor's sign.
static INLINE float rest_of(float a, float b) { return __builtin_fmodf(a, b); }
static INLINE double rest_of(double a, double b) { return __builtin_fmod(a, b); }
template <class T> static INLINE T rest_of(T a, T b) {
  if (b == 0) fault = DIVISION;
  return b == 0 || b + 1 == 0 ? 0 : a % b;
}
template <class T> static INLINE T remainder_of(T a, T b) {
  const T rest = rest_of(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> static INLINE T floor_divide_of(T a, T b) {
  const T rest = rest_of(a, b);
  if (b == 0) return T(0.5) ? a / b : 0;
  return b + 1 == 0 ? floor_of(T(-a)) : round_of(T((a - rest) / b)) - (rest != 0 && (rest < 0) != (b < 0));
}

template <class T> static constexpr T highest() {
  if constexpr (T(2) == T(1)) return true;
  else if constexpr (T(0.5) != 0) return INFINITE;
  else return T(-1) > 0 ? T(-1) : T(~0ull >> (65 - 8 * sizeof(T)));
}
struct Sum {
  template <class T> static INLINE T identity() { return 0; }
  template <class T> static INLINE T of(T a, T b) { return a + b; }
};
struct Most {
  template <class T> static INLINE T identity() { return T(-1) > 0 ? T(0) : T(-highest<T>() - 1); }
  template <class T> static INLINE T of(T a, T b) { return maximum_of(a, b); }
};
struct Least {
  template <class T> static INLINE T identity() { return highest<T>(); }
  template <class T> static INLINE T of(T a, T b) { return minimum_of(a, b); }
};
// A result for each lane of a vector. They are combined by halves.
template <class Combine, class T, int COUNT> struct Lanes {
  T each[COUNT];
  INLINE Lanes() { VECTOR for (int lane = 0; lane < COUNT; lane++) each[lane] = Combine::template identity<T>(); }
  INLINE T combined() const {
    if constexpr (COUNT == 1) return each[0];
    else {
      Lanes<Combine, T, COUNT / 2> halved;
      VECTOR for (int lane = 0; lane < COUNT / 2; lane++) halved.each[lane] = Combine::of(each[lane], each[lane + COUNT / 2]);
      return halved.combined();
    }
  }
};

// Matrix products. A tile of the result stays in registers while a block of the inner dimension goes by.
#if defined(__AVX512F__)
constexpr long WIDTH = 16, MOST_VECTORS = 4;
#elif defined(__AVX__)
constexpr long WIDTH = 8, MOST_VECTORS = 2;
#else
constexpr long WIDTH = 4, MOST_VECTORS = 4;
#endif
constexpr long BLOCK_OF_ROWS = 24, BLOCK_OF_INNER = 128;
typedef float Vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
static constexpr long least(long a, long b) { return a < b ? a : b; }
static constexpr long parts_in(long size, long part) { return (size + part - 1) / part; }

struct Strides { long result, left_row, left_inner, right; };

// The bits of a float can hold two bfloat16 that are neighbours in the inner dimension. One instruction takes both.
template <bool PAIRED> static INLINE Vector plus_product(Vector sum, float left, Vector right) {
  if constexpr (!PAIRED) return sum + left * right;
  else {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left - Vector{}), "v"(right));
    return sum;
  }
}

// Rows and columns beyond the edge repeat the last ones, so that every tile is whole.
template <bool PAIRED, int ROWS, int VECTORS>
static __attribute__((noinline)) void tile(float* result, const float* left, const float* right, const Strides& strides,
                                           long rows, long columns, long inner, bool adds) {
  Vector sums[ROWS][VECTORS] = {};
  const long last = least(columns, VECTORS * WIDTH) - WIDTH, left_step = strides.left_inner, right_step = strides.right;
  const float* lefts[ROWS];
  float* results[ROWS];
  UNROLLED for (int i = 0; i < ROWS; i++) {
    lefts[i] = left + least(i, rows - 1) * strides.left_row;
    results[i] = result + least(i, rows - 1) * strides.result;
  }
#define COLUMN(j) (j + 1 < VECTORS ? j * WIDTH : last)
#define EACH UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int j = 0; j < VECTORS; j++)
  if (adds) EACH sums[i][j] = *(Vector*)(results[i] + COLUMN(j));
  long k = 0;
  do {
    EACH sums[i][j] = plus_product<PAIRED>(sums[i][j], lefts[i][k], *(const Vector*)(right + COLUMN(j)));
    k += left_step, right += right_step;
  } while (--inner);
  EACH *(Vector*)(results[i] + COLUMN(j)) = sums[i][j];
}

// A tile of one vector would overlap the tile before it, so the last two share their vectors evenly.
template <bool PAIRED, long ROWS, long COLUMNS>
static INLINE void tiles(float* result, const float* left, const float* right, const Strides& strides, long rows,
                         long inner, bool adds) {
  constexpr long ALL = parts_in(COLUMNS, WIDTH), REST = (ALL - 1) % MOST_VECTORS + 1;
  constexpr bool IS_LONE = REST == 1 && ALL > 1 && COLUMNS % WIDTH;
  constexpr long VECTORS = ALL <= MOST_VECTORS ? ALL : IS_LONE && ALL == MOST_VECTORS + 1 ? (MOST_VECTORS > 2 ? 3 : ALL) : MOST_VECTORS;
  constexpr long REPEATS = ALL <= MOST_VECTORS + 1 ? 1 : (ALL - 1) / MOST_VECTORS - IS_LONE;
  constexpr long HEIGHT = ROWS == 1 ? 1 : ROWS <= 4 || VECTORS > MOST_VECTORS ? 4 : 2 * VECTORS <= MOST_VECTORS ? 8 : ROWS % 6 && ROWS < 40 ? 4 : 6;
  for (long column = 0; column < REPEATS * VECTORS * WIDTH; column += VECTORS * WIDTH)
    for (long row = 0; row < rows; row += HEIGHT)
      tile<PAIRED, HEIGHT, VECTORS>(result + row * strides.result + column, left + row * strides.left_row, right + column,
                                    strides, rows - row, COLUMNS - column, inner, adds);
  if constexpr (constexpr long DONE = REPEATS * VECTORS * WIDTH; DONE < COLUMNS)
    tiles<PAIRED, ROWS, COLUMNS - DONE>(result + DONE, left, right + DONE, strides, rows, inner, adds);
}

template <bool PAIRED, long ROWS, long INNER, long COLUMNS, long LEFT_EACH, long LEFT_ROW, long LEFT_INNER, long RIGHT_EACH, long RIGHT>
static INLINE void product(char* const* p, long from, long to) {
  constexpr Strides strides = {COLUMNS, LEFT_ROW, LEFT_INNER, RIGHT};
  constexpr long BLOCKS = parts_in(ROWS, BLOCK_OF_ROWS), DEPTH = parts_in(INNER, parts_in(INNER, BLOCK_OF_INNER));
  for (long each = from / BLOCKS; each * BLOCKS < to; each++) {
    const long row = (from > each * BLOCKS ? from - each * BLOCKS : 0) * BLOCK_OF_ROWS;
    const long rows = least((to - each * BLOCKS) * BLOCK_OF_ROWS, ROWS) - row;
    for (long k = 0; k < INNER; k += DEPTH)
      tiles<PAIRED, ROWS, COLUMNS>((float*)p[0] + (each * ROWS + row) * COLUMNS,
                                   (float*)p[1] + each * LEFT_EACH + row * LEFT_ROW + k * LEFT_INNER,
                                   (float*)p[2] + each * RIGHT_EACH + k * RIGHT, strides, rows, least(DEPTH, INNER - k), k > 0);
  }
}

// Interleaving the two halves of a block of 16 x 16 four times transposes it.
static __attribute__((noinline, unused)) void transpose_block(float* result, long result_row, const float* given, long given_row) {
  alignas(64) float blocks[2][256];
  for (long row = 0; row < 16; row++) __builtin_memcpy(blocks[0] + 16 * row, given + row * given_row, 64);
  UNROLLED for (int round = 0; round < 4; round++) VECTOR for (int i = 0; i < 128; i++) {
    blocks[1 - round % 2][2 * i] = blocks[round % 2][i];
    blocks[1 - round % 2][2 * i + 1] = blocks[round % 2][i + 128];
  }
  for (long row = 0; row < 16; row++) __builtin_memcpy(result + row * result_row, blocks[0] + 16 * row, 64);
}

template <long ROWS, long COLUMNS, long GIVEN_EACH, long GIVEN_COLUMN>
static INLINE void transpose(char* const* p, long from, long to) {
  for (long part = from; part < to; part++) {
    const long each = part / parts_in(COLUMNS, 16), column = least(part % parts_in(COLUMNS, 16) * 16, COLUMNS - 16);
    for (long block = 0; block < ROWS; block += 16) {
      const long row = least(block, ROWS - 16);
      transpose_block((float*)p[0] + (each * ROWS + row) * COLUMNS + column, COLUMNS,
                      (float*)p[1] + each * GIVEN_EACH + column * GIVEN_COLUMN + row, GIVEN_COLUMN);
    }
  }
}

// Each two rows of bfloat16 become one row of pairs.
template <long PAIRS, long COLUMNS, long GIVEN_EACH, long GIVEN_ROW>
static INLINE void interleave(char* const* p, long from, long to) {
  for (long part = from; part < to; part++) {
    const uint16_t* given = (uint16_t*)p[1] + part / PAIRS * GIVEN_EACH + part % PAIRS * 2 * GIVEN_ROW;
    uint32_t* result = (uint32_t*)p[0] + part * COLUMNS;
    VECTOR for (long i = 0; i < COLUMNS; i++) result[i] = given[i] | uint32_t(given[GIVEN_ROW + i]) << 16;
  }
}

typedef void Kernel(char* const* p, long from, long to);
extern Kernel* const kernels[];

// For each step, ``plan`` holds its kernel, parts, threads and number of operands, and then each one's base and offset.
extern "C" int run(const int64_t* plan, char* const* bases) {
  for (fault = NONE; plan[0] >= 0 && !fault; plan += 4 + 2 * plan[3]) {
    char* p[plan[3]];
    for (long i = 0; i < plan[3]; i++) p[i] = bases[plan[4 + 2 * i]] + plan[5 + 2 * i];
    const long parts = plan[1], threads = plan[2];
    if (threads == 1) kernels[plan[0]](p, 0, parts);
    else {
#pragma omp parallel for
      for (long i = 0; i < threads; i++) kernels[plan[0]](p, parts * i / threads, parts * (i + 1) / threads);
    }
  }
  return fault;
}
