// A gather of rows, and its backward pass. `index` has `count` row numbers for each sample.

// Neighbouring samples read neighbouring rows, so several go together. Otherwise each read opens another page.
constexpr int64_t BLOCK = 8, PARALLEL_NUMBERS = 65536;

EXPORT int64_t gather(const float* rows, int64_t dim, const int64_t* index, int64_t samples, int64_t count,
                      float* out, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (samples * count * dim > PARALLEL_NUMBERS)
  for (int64_t first = 0; first < samples; first += BLOCK)
    for (int64_t k = 0; k < count; ++k)
      for (int64_t sample = first; sample < min(first + BLOCK, samples); ++sample)
        memcpy(out + (sample * count + k) * dim, rows + index[sample * count + k] * dim, dim * sizeof(float));
  return OK;
}

// The first `shared` rows of the result are divided by `sharers`. Each thread owns a stretch of the result and adds in
// the same order, so the sums do not depend on the number of threads.
EXPORT int64_t add(float* out, int64_t rows, int64_t dim, const int64_t* index, int64_t samples, int64_t count,
                   const float* values, int64_t stride, int64_t shared, int64_t sharers, int64_t threads) {
  static thread_local Scratch<bool> memory;
  bool* written = memory.reserve(rows);
  if (!written) return OUT_OF_MEMORY;
  memset(written, 0, rows);
  const float share = 1.0f / sharers;
  if (samples * count * dim < PARALLEL_NUMBERS) threads = 1;
#pragma omp parallel for num_threads(threads)
  for (int64_t part = 0; part < threads; ++part) {
    const int64_t begin = rows * part / threads, end = rows * (part + 1) / threads;
    for (int64_t first = 0; first < samples; first += BLOCK)
      for (int64_t k = 0; k < count; ++k)
        for (int64_t sample = first; sample < min(first + BLOCK, samples); ++sample) {
          const int64_t row = index[sample * count + k];
          if (row < begin || row >= end) continue;
          float* __restrict to = out + row * dim;
          const float* __restrict from = values + sample * stride + k * dim;
          const float scale = row < shared ? share : 1.0f;
          if (written[row])
            for (int64_t column = 0; column < dim; ++column) to[column] += scale * from[column];
          else
            for (int64_t column = 0; column < dim; ++column) to[column] = scale * from[column];
          written[row] = true;
        }
    for (int64_t row = begin; row < end; ++row)
      if (!written[row]) memset(out + row * dim, 0, dim * sizeof(float));
  }
  return OK;
}
