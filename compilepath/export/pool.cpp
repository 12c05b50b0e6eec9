// Compiled into a package. Pools the bags of a fixed batch straight into their columns of the output.
// The graph has made the starts safe to use. A bad id reads its table's first row, and `any_outside` reports it.

namespace compilepath {

typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int64_t LANES = 8;
constexpr int64_t AHEAD = 24;             // rows in flight, to hide the latency of memory
constexpr int64_t BAGS_PER_TASK = 256;    // of one feature, so that its hot rows stay in one core's cache
constexpr int64_t PARALLEL_WORK = 65536;  // numbers to add; below this, waking a thread costs more

template <int64_t WIDTH, int WRITE>
__attribute__((always_inline)) inline void prefetch(const float* row) {
  for (int64_t at = 0; at < WIDTH; at += 16) __builtin_prefetch(row + at, WRITE);
  if (WRITE || WIDTH % 16) __builtin_prefetch(row + WIDTH - 1, WRITE);
}

template <int64_t WIDTH, bool WEIGHTED, bool MEAN>
void pool_bags(float* out, int64_t row_stride, int64_t column_stride, const float* table, uint64_t rows,
               const int64_t* ids, const int64_t* starts, const float* weights, int64_t bags) {
  constexpr int64_t WHOLE = WIDTH / LANES, REST = WIDTH % LANES;
  auto row_of = [=](int64_t k) { return table + ((uint64_t)ids[k] < rows ? ids[k] : 0) * WIDTH; };
  const int64_t end = starts[bags];
  int64_t k = starts[0];
  for (int64_t early = k; early < end && early < k + AHEAD; ++early) prefetch<WIDTH, 0>(row_of(early));
  for (int64_t bag = 0; bag < bags; ++bag, out += row_stride) {
    prefetch<WIDTH, 1>(out + 4 * row_stride);
    const int64_t stop = starts[bag + 1], length = stop - k;
    Lanes sum[WHOLE + 1] = {};  // only constants index it, so that it stays in registers
    for (; k < stop; ++k) {
      if (k + AHEAD < end) prefetch<WIDTH, 0>(row_of(k + AHEAD));
      const float *row = row_of(k), weight = WEIGHTED ? weights[k] : 1.0f;
      for (int64_t i = 0; i < WHOLE; ++i) sum[i] += weight * *(const Lanes*)(row + i * LANES);
      for (int64_t i = 0; i < REST; ++i) sum[WHOLE][i] += weight * row[WHOLE * LANES + i];
    }
    if (MEAN && length > 1)
      for (int64_t i = 0; i <= WHOLE; ++i) sum[i] /= (float)length;
    float spread[WIDTH];
    float* result = column_stride == 1 ? out : spread;
    for (int64_t i = 0; i < WHOLE; ++i) *(Lanes*)(result + i * LANES) = sum[i];
    for (int64_t i = 0; i < REST; ++i) result[WHOLE * LANES + i] = sum[WHOLE][i];
    if (column_stride != 1)
      for (int64_t i = 0; i < WIDTH; ++i) out[i * column_stride] = spread[i];
  }
}

template <class Element>
Element* data(AtenTensorHandle tensor) {
  void* pointer = nullptr;
  if (tensor) aoti_torch_get_data_ptr(tensor, &pointer);
  return static_cast<Element*>(pointer);
}

template <int64_t WIDTH, bool WEIGHTED, bool MEAN>
void pool(AtenTensorHandle out, AtenTensorHandle table, AtenTensorHandle first_rows, AtenTensorHandle row_counts,
          AtenTensorHandle ids, AtenTensorHandle starts, AtenTensorHandle weights) {
  int64_t *sizes, *strides;
  aoti_torch_get_sizes(out, &sizes);
  aoti_torch_get_strides(out, &strides);
  const int64_t samples = sizes[0], features = sizes[1] / WIDTH, parts = (samples + BAGS_PER_TASK - 1) / BAGS_PER_TASK;
  const int64_t *firsts = data<int64_t>(first_rows), *limits = data<int64_t>(row_counts);
  const int64_t *all_ids = data<int64_t>(ids), *edges = data<int64_t>(starts);
  const float *rows = data<float>(table), *all_weights = data<float>(weights);
  float* pooled = data<float>(out);
  const int64_t work = (edges[features * samples] + features * samples) * WIDTH, tasks = features * parts;
  // Neighbouring features share cache lines of the output, so a thread takes several at a time.
#pragma omp parallel for schedule(dynamic, tasks / 16 + 1) if (work >= PARALLEL_WORK)
  for (int64_t task = 0; task < tasks; ++task) {
    const int64_t feature = task / parts, first = task % parts * BAGS_PER_TASK;
    pool_bags<WIDTH, WEIGHTED, MEAN>(pooled + first * strides[0] + feature * WIDTH * strides[1], strides[0], strides[1],
                                     rows + firsts[feature] * WIDTH, limits[feature], all_ids,
                                     edges + feature * samples + first, all_weights,
                                     std::min(BAGS_PER_TASK, samples - first));
  }
}

inline void any_outside(AtenTensorHandle out, AtenTensorHandle row_counts, AtenTensorHandle ids,
                        AtenTensorHandle starts) {
  int64_t features, edge_count;
  aoti_torch_get_numel(row_counts, &features);
  aoti_torch_get_numel(starts, &edge_count);
  const int64_t *limits = data<int64_t>(row_counts), *edges = data<int64_t>(starts), samples = (edge_count - 1) / features;
  const uint64_t* all_ids = data<uint64_t>(ids);
  bool found = false;
  for (int64_t feature = 0; feature < features; ++feature)
    for (int64_t k = edges[feature * samples], end = edges[(feature + 1) * samples]; k < end; ++k)
      found |= all_ids[k] >= (uint64_t)limits[feature];
  *data<bool>(out) = found;
}

}  // namespace compilepath
