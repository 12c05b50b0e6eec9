// Finds raw ids in a sorted list, and gives the row that stands beside each. An id that is absent gets `fallback`.

// Each search waits for memory at every level, so several go down together.
constexpr int64_t BLOCK = 32, PARALLEL_IDS = 4096;

EXPORT int64_t find(const int64_t* known, const int64_t* rows, int64_t size, int64_t fallback, const int64_t* ids,
                    int64_t count, int64_t* out, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > PARALLEL_IDS)
  for (int64_t first = 0; first < count; first += BLOCK) {
    const int64_t block = min(BLOCK, count - first);
    int64_t at[BLOCK] = {};
    // The first entry that is not below the id, or the last entry, is among the `left` from `at` on.
    for (int64_t left = size; left > 1; left -= left / 2)
      for (int64_t k = 0, half = left / 2; k < block; ++k) at[k] += half & -(known[at[k] + half - 1] < ids[first + k]);
    for (int64_t k = 0; k < block; ++k) out[first + k] = known[at[k]] == ids[first + k] ? rows[at[k]] : fallback;
  }
  return OK;
}
