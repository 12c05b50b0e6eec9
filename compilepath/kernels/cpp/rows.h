// One table row in vector registers, for the variant's DIM and TABLE_TYPE.
enum { POOL, WEIGHT_GRADIENT, SGD, ADAGRAD, ROWWISE_ADAGRAD, SPARSE_ADAM, SQUARED_NORM, COLLECT, PARTIAL_ROWWISE_ADAM };
#define FLOAT32 0
#define FLOAT16 1
#define BFLOAT16 2
#define USES_FLOAT16 (CODE_BITS || TABLE_TYPE == FLOAT16 || OUTPUT_TYPE == FLOAT16 || POOLED_TYPE == FLOAT16)

#if ID_BITS == 64
typedef int64_t Id;
#else
typedef int32_t Id;
#endif

#if defined(__AVX512F__)
constexpr int NATIVE_LANES = 16;
#elif defined(__AVX__)
constexpr int NATIVE_LANES = 8;
#else
constexpr int NATIVE_LANES = 4;
#endif

constexpr int lanes_within(int lanes) { return lanes <= DIM ? lanes : lanes_within(lanes / 2); }
constexpr int LANES = lanes_within(NATIVE_LANES);
constexpr int PIECES = (DIM + LANES - 1) / LANES;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

// When LANES does not divide DIM, the last piece overlaps the one before it, so no access needs a mask.
constexpr int offset_of(int piece) { return piece == PIECES - 1 ? DIM - LANES : piece * LANES; }
#define EACH_PIECE(p) _Pragma("GCC unroll 16") for (int p = 0; p < PIECES; ++p)

INLINE Floats load_piece(const float* from) {
  Floats v;
  memcpy(&v, from, sizeof v);
  return v;
}
INLINE void store_piece(float* to, Floats v) { memcpy(to, &v, sizeof v); }

// The header takes longer to compile than a whole kernel, so only the variants that need it include it.
#if USES_FLOAT16 && defined(__F16C__)
#include <immintrin.h>
#if defined(__AVX512F__) && DIM >= 16
INLINE Floats from_float16(Halves h) { return (Floats)_mm512_cvtph_ps((__m256i)h); }
INLINE Halves to_float16(Floats v) { return (Halves)_mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE Floats from_float16(Halves h) {
  __m128i packed = _mm_setzero_si128();
  memcpy(&packed, &h, sizeof h);
  __m256 wide = _mm256_cvtph_ps(packed);
  return load_piece((const float*)&wide);
}
INLINE Halves to_float16(Floats v) {
  __m256 wide = _mm256_setzero_ps();
  memcpy(&wide, &v, sizeof v);
  __m128i packed = _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
  Halves h;
  memcpy(&h, &packed, sizeof h);
  return h;
}
#endif
#elif USES_FLOAT16
#if defined(__aarch64__)
typedef __fp16 Float16;
#else
typedef _Float16 Float16;
#endif
INLINE Floats from_float16(Halves h) {
  Float16 lanes[LANES];
  memcpy(lanes, &h, sizeof h);
  Floats v;
  for (int i = 0; i < LANES; ++i) v[i] = lanes[i];
  return v;
}
INLINE Halves to_float16(Floats v) {
  Float16 lanes[LANES];
  for (int i = 0; i < LANES; ++i) lanes[i] = (Float16)v[i];
  Halves h;
  memcpy(&h, lanes, sizeof h);
  return h;
}
#else
Floats from_float16(Halves);  // never called
Halves to_float16(Floats);
#endif

template <int TYPE = TABLE_TYPE>
INLINE Floats widen(Halves h) {
  if constexpr (TYPE == FLOAT16) return from_float16(h);
  else return (Floats)(__builtin_convertvector(h, Words) << 16);
}

template <int TYPE = TABLE_TYPE>
INLINE Halves narrow(Floats v) {
  if constexpr (TYPE == FLOAT16) return to_float16(v);
  Words bits = (Words)v, nan = (Words)(v != v);
  Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector((nearest_even & ~nan) | (nan & 0x7fc0), Halves);
}

// Eager holds pooled rows and gradients in the table's type.
template <int TYPE = TABLE_TYPE>
INLINE Floats rounded(Floats v) {
  if constexpr (TYPE == FLOAT32) return v;
  else return widen<TYPE>(narrow<TYPE>(v));
}

#if TABLE_TYPE == FLOAT32
typedef float Element;
#else
typedef uint16_t Element;

INLINE Floats load_piece(const Element* from) {
  Halves h;
  memcpy(&h, from, sizeof h);
  return widen(h);
}
INLINE void store_piece(Element* to, Floats v) {
  Halves h = narrow(v);
  memcpy(to, &h, sizeof h);
}
#endif

struct Row {
  Floats piece[PIECES];
};

INLINE Row zeros() {
  Row row;
  EACH_PIECE(p) row.piece[p] = Floats{};
  return row;
}

template <typename T>
INLINE Row load(const T* from) {
  Row row;
  EACH_PIECE(p) row.piece[p] = load_piece(from + offset_of(p));
  return row;
}

template <typename T>
INLINE void store(T* to, const Row& row) {
  EACH_PIECE(p) store_piece(to + offset_of(p), row.piece[p]);
}

template <typename T>
INLINE void add_scaled(Row& sum, const T* from, float factor) {
  EACH_PIECE(p) sum.piece[p] += load_piece(from + offset_of(p)) * factor;
}

INLINE void multiply(Row& row, float factor) { EACH_PIECE(p) row.piece[p] *= factor; }
INLINE void round_to_output_type(Row& row) { EACH_PIECE(p) row.piece[p] = rounded<OUTPUT_TYPE>(row.piece[p]); }

INLINE float dot(const Row& a, const Row& b) {
  Floats sum = a.piece[PIECES - 1] * b.piece[PIECES - 1];
  for (int i = 0; i < PIECES * LANES - DIM; ++i) sum[i] = 0;  // the overlap counts once
  EACH_PIECE(p) if (p < PIECES - 1) sum += a.piece[p] * b.piece[p];
  float lanes[LANES];
  store_piece(lanes, sum);
  _Pragma("GCC unroll 4") for (int half = LANES / 2; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  return lanes[0];
}

INLINE Floats square_root(Floats v) {
#ifdef __AVX512F__
  if constexpr (LANES == 16) {  // compilers would split the loop below in two, and join the halves through memory
    asm("vsqrtps %0, %0" : "+v"(v));
    return v;
  }
#endif
  float lanes[LANES];
  store_piece(lanes, v);
  _Pragma("omp simd") for (int i = 0; i < LANES; ++i) lanes[i] = __builtin_sqrtf(lanes[i]);
  return load_piece(lanes);
}

template <typename T>
INLINE void prefetch_row(const T* row) {
  constexpr int bytes = DIM * sizeof(T);
  _Pragma("GCC unroll 16") for (int at = 0; at < bytes; at += 64) prefetch((const char*)row + at);
  if (bytes % 64 && 64 % bytes) prefetch((const char*)row + bytes - 1);
}

// How many rows ahead to prefetch. A lookup meets its hot rows again and again, and those are in cache already, so it
// must look further than an update to keep as many cache lines in flight.
constexpr int LINES_PER_ROW = (ROW_BYTES + 63) / 64;
constexpr int LINES_AHEAD = ACTION == POOL ? 192 : 48;
constexpr int AHEAD = max(4, LINES_AHEAD / max(2, LINES_PER_ROW));

// Waking other threads costs a few microseconds, which is the time for about this many row pieces.
constexpr int64_t PARALLEL_WORK = 2048;

// One lookup: `Bags`, and the pooled rows or their gradient.
struct Call {
  const Id* ids;
  const int64_t* offsets;
  const Slot* extents;
  const float* weights;
  const int64_t* inverse;
  float* pooled;
  int64_t pooled_stride, samples, flat;

  float* first_row(const Slot& extent, int64_t column) const { return pooled + (flat ? extent.inverse_row : column); }
  int64_t row_stride() const { return flat ? DIM : pooled_stride; }
  int64_t id_count(const Slot& extent) const { return offsets[extent.first_bag + extent.bags] - offsets[extent.first_bag]; }
};

// A row of `FeatureGroup.features`.
struct Feature {
  int64_t index;
  const Element* table;
  int64_t column, mean, copy;
};

// The rows of one table that a batch touched, in order, each with its merged gradient.
struct Collected {
  int64_t* ids;
  float* sums;
  int64_t count;
};
