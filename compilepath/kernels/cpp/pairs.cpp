// The dot products of chosen pairs of each sample's vectors, as in DLRM's interaction, and their gradient.

struct Pairs {
  const float* vectors;  // [samples, count, width]
  int64_t samples, count, width;
  const int64_t *first, *second;
  int64_t pairs;
};

static void multiply_alone(const Product& p, float* room) {
  for (int64_t first = 0; first < p.columns; first += WIDEST)
    multiply_block(p, {0, p.rows, first, least(first + WIDEST, p.columns)}, room);
}

// Calls `work(sample, cells, matrix, stride, room)`. `cells` has each pair's place in `matrix`, then its mirror's.
template <typename Work>
static int64_t each_sample(const Pairs& p, int64_t threads, Work work) {
  static thread_local Scratch<int64_t> cell_memory;
  int64_t* cells = cell_memory.reserve(2 * p.pairs);
  if (!cells) return OUT_OF_MEMORY;
  const int64_t stride = (p.count + PANEL - 1) / PANEL * PANEL;
  for (int64_t k = 0; k < p.pairs; ++k) {
    const int64_t i = p.first[k] + (p.first[k] < 0) * p.count, j = p.second[k] + (p.second[k] < 0) * p.count;
    if (least(i, j) < 0 || most(i, j) >= p.count) return BAD_BATCH;
    cells[k] = i * stride + j;
    cells[p.pairs + k] = j * stride + i;
  }
  if (p.samples * p.count * p.count * p.width < PARALLEL_PRODUCTS) threads = 1;
  bool enough_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : enough_memory)
  {
    static thread_local Scratch<float> matrix_memory;
    float *room = own_room().floats.reserve(ROOM_TO_PACK), *matrix = matrix_memory.reserve(stride * (p.count + p.width));
    enough_memory = room && matrix;
#pragma omp for nowait
    for (int64_t sample = 0; sample < p.samples; ++sample)
      if (enough_memory) work(sample, cells, matrix, stride, room);
  }
  return enough_memory ? OK : OUT_OF_MEMORY;
}

EXPORT int64_t pair_products(const Pairs* pairs, float* out, int64_t threads) {
  const Pairs p = *pairs;
  return each_sample(p, threads, [&](int64_t sample, const int64_t* cells, float* all, int64_t stride, float* room) {
    // The vectors are copied with zeros after them, so that every tile is whole.
    float* padded = all + stride * p.count;
    memcpy(padded, p.vectors + sample * p.count * p.width, p.count * p.width * sizeof(float));
    memset(padded + p.count * p.width, 0, (stride - p.count) * p.width * sizeof(float));
    multiply_alone({p.count, stride, p.width, {padded, p.width}, {padded, p.width, true}, all, stride}, room);
    for (int64_t k = 0; k < p.pairs; ++k) out[sample * p.pairs + k] = all[cells[k]];
  });
}

EXPORT int64_t pair_gradients(const Pairs* pairs, const float* grad, int64_t grad_stride, float* out, int64_t threads) {
  const Pairs p = *pairs;
  return each_sample(p, threads, [&](int64_t sample, const int64_t* cells, float* both, int64_t stride, float* room) {
    const float* own = grad + sample * grad_stride;
    memset(both, 0, stride * p.count * sizeof(float));
    for (int64_t k = 0; k < p.pairs; ++k) {
      both[cells[k]] += own[k];
      both[cells[p.pairs + k]] += own[k];
    }
    const int64_t at = sample * p.count * p.width;
    multiply_alone({p.count, p.width, p.count, {both, stride}, {p.vectors + at, p.width}, out + at, p.width}, room);
  });
}
