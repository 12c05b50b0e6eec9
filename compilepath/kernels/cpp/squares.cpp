// Sums the squares of a float32 table, and copies it in the same pass if asked.

typedef float Four __attribute__((vector_size(16)));

constexpr int64_t TASK_ELEMENTS = 1 << 14;  // a longer float sum gathers visible rounding
constexpr int SUMS = 8;

// Past the cache, as an ordinary store would first read the line: 4.7 ms for 80 MB on Ice Lake, against 10.7.
INLINE void stream(float* aligned, Four values) {
#if defined(__clang__)
  __builtin_nontemporal_store(values, (Four*)aligned);
#elif defined(__SSE__)
  __builtin_ia32_movntps(aligned, values);
#else
  *(Four*)aligned = values;
#endif
}

static double sum_part(const float* weights, float* copy, int64_t at, int64_t end) {
  Four sums[SUMS] = {};
  for (; at + 4 * SUMS <= end; at += 4 * SUMS) {
    prefetch(weights + at + 1024), prefetch(weights + at + 1040);
#pragma GCC unroll 8
    for (int i = 0; i < SUMS; ++i) {
      Four values;
      memcpy(&values, weights + at + 4 * i, sizeof values);
      sums[i] += values * values;
      if (copy) stream(copy + at + 4 * i, values);
    }
  }
  double total = 0;
  for (Four sum : sums) total += (double)sum[0] + sum[1] + sum[2] + sum[3];
  for (; at < end; ++at) {
    total += weights[at] * weights[at];
    if (copy) copy[at] = weights[at];
  }
  return total;
}

// Parts are added in order, so the result does not depend on the number of threads.
EXPORT int64_t sum_of_squares(const float* weights, int64_t count, float* copy, float* out, int64_t threads) {
  static thread_local Scratch<double> scratch;
  const int64_t tasks = (count + TASK_ELEMENTS - 1) / TASK_ELEMENTS;
  double* parts = scratch.reserve(tasks);
  if (!parts) return OUT_OF_MEMORY;
#pragma omp parallel num_threads(tasks < 2 ? 1 : threads)
  {
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < tasks; ++task)
      parts[task] = sum_part(weights, copy, task * TASK_ELEMENTS, min((task + 1) * TASK_ELEMENTS, count));
    __atomic_thread_fence(__ATOMIC_SEQ_CST);  // streamed stores are otherwise in no order with others
  }
  double total = 0;
  for (int64_t task = 0; task < tasks; ++task) total += parts[task];
  *out = total;
  return OK;
}
