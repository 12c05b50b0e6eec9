// Shared by every CPU kernel. It includes no torch or C++ library header, so a variant builds in well under a second.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EXPORT extern "C" __attribute__((visibility("default")))

enum Status { OK, BAD_BATCH, OUT_OF_MEMORY };

INLINE constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE bool is_finite(float value) { return __builtin_isfinite(value); }

// Into the second cache, which keeps more misses in flight than the first. On Zen 4 that saves a fifth to a third of a
// lookup, an update or a sweep.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// A row of `Bags.extents`.
struct Slot {
  int64_t first_bag, bags, inverse_row;
};

// Working memory that is kept between calls, because fresh pages cost more than the work done on them.
template <typename T>
struct Scratch {
  T* data = nullptr;
  int64_t capacity = 0;

  // Null when memory has run out. Growing drops the contents.
  T* reserve(int64_t count) {
    if (count > capacity || !data) {
      free(data);
      capacity = count + count / 4 + 64;
      data = (T*)aligned_alloc(64, (capacity * sizeof(T) + 63) / 64 * 64);
    }
    return data;
  }
  ~Scratch() { free(data); }
};
