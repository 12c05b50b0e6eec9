// The backward pass of a gather of rows. The first `shared` rows of the result are divided by `sharers`.

// Each thread owns a stretch of the result and adds in the order of `picks`, so the sums do not depend on threads.
EXPORT int64_t add_rows(float* out, int64_t rows, int64_t width, const int64_t* picks, int64_t count,
                        const float* values, int64_t shared, int64_t sharers, int64_t threads) {
  if (count * width < 65536) threads = 1;
#pragma omp parallel for num_threads(threads)
  for (int64_t part = 0; part < threads; ++part) {
    const int64_t begin = rows * part / threads, end = rows * (part + 1) / threads;
    if (begin == end) continue;
    memset(out + begin * width, 0, (end - begin) * width * sizeof(float));
    for (int64_t k = 0; k < count; ++k) {
      if (picks[k] < begin || picks[k] >= end) continue;
      float* __restrict to = out + picks[k] * width;
      const float* __restrict from = values + k * width;
      const float scale = picks[k] < shared ? 1.0f / sharers : 1.0f;
      for (int64_t column = 0; column < width; ++column) to[column] += scale * from[column];
    }
  }
  return OK;
}
