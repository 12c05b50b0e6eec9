// The dot products of chosen pairs of each sample's vectors, as in DLRM's interaction, and their gradient.

struct Pairs {
  const float* vectors;  // [samples, count, width]
  int64_t samples, count, width;
  const int64_t *first, *second;
  int64_t pairs;
};

// Where the pairs lie in a sample's square matrix, whose rows are padded to whole panels.
struct Cells {
  int64_t stride;
  int32_t *own, *mirrored;
  uint8_t* wanted;  // by row of tiles and panel
  bool distinct;    // no two pairs or mirrors share a cell
};

static Status find_cells(const Pairs& p, Cells& cells) {
  static thread_local Scratch<int32_t> places;
  static thread_local Scratch<uint8_t> flags;
  const int64_t stride = (p.count + PANEL - 1) / PANEL * PANEL, size = stride * p.count;
  if (size > INT32_MAX || !places.reserve(2 * p.pairs) || !flags.reserve(2 * size)) return OUT_OF_MEMORY;
  memset(flags.data, 0, 2 * size);
  cells = {stride, places.data, places.data + p.pairs, flags.data, true};
  uint8_t* taken = flags.data + size;
  for (int64_t k = 0; k < p.pairs; ++k) {
    const int64_t i = p.first[k] + (p.first[k] < 0) * p.count, j = p.second[k] + (p.second[k] < 0) * p.count;
    if (min(i, j) < 0 || max(i, j) >= p.count) return BAD_BATCH;
    cells.own[k] = i * stride + j;
    cells.mirrored[k] = j * stride + i;
    cells.wanted[i / TILE_ROWS * stride + j / PANEL] = true;
    cells.distinct &= i != j && !taken[cells.own[k]];
    taken[cells.own[k]] = taken[cells.mirrored[k]] = true;
  }
  return OK;
}

// Calls `work(sample, cells, room)`. A thread's room starts as zeros.
template <typename Work>
static int64_t each_sample(const Pairs& p, int64_t threads, Work work) {
  Cells cells;
  if (const Status status = find_cells(p, cells)) return status;
  if (p.samples * p.count * p.count * p.width < PARALLEL_PRODUCTS) threads = 1;
  const int64_t size = cells.stride * (p.count + 2 * p.width);
  bool enough_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : enough_memory)
  {
    float* room = own_room().floats.reserve(size + ROOM_TO_PACK);
    if ((enough_memory = room)) memset(room, 0, size * sizeof(float));
#pragma omp for nowait
    for (int64_t sample = 0; sample < p.samples; ++sample)
      if (room) work(sample, cells, room);
  }
  return enough_memory ? OK : OUT_OF_MEMORY;
}

EXPORT int64_t pair_products(const Pairs* pairs, float* out, int64_t threads) {
  const Pairs p = *pairs;
  return each_sample(p, threads, [=](int64_t sample, const Cells cells, float* all) {
    float *padded = all + cells.stride * p.count, *packed = padded + cells.stride * p.width;
    memcpy(padded, p.vectors + sample * p.count * p.width, p.count * p.width * sizeof(float));
    pack<PANEL>({padded, p.width, true}, 0, p.width, 0, cells.stride, packed);
    for (int64_t i = 0; i < p.count; i += TILE_ROWS)
      for (int64_t j = 0; j < cells.stride; j += PANEL)
        if (cells.wanted[i / TILE_ROWS * cells.stride + j / PANEL])
          MULTIPLY[0][min(TILE_ROWS, p.count - i) - 1](
              {padded + i * p.width, packed + j * p.width, p.width, p.width, all + i * cells.stride + j, cells.stride});
    float* own = out + sample * p.pairs;
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < p.pairs; ++k) own[k] = all[cells.own[k]];
  });
}

// As eager has it: one product with the pairs' gradients and one with their transpose. Adding the two matrices first
// gives an infinity where a zero in either gives NaN. `square` is left as zeros.
static void multiply_unmirrored(const Pairs& p, const Cells& cells, const float* grad, const float* vectors,
                                float* square, float* out) {
  memset(square, 0, cells.stride * p.count * sizeof(float));
  for (int64_t k = 0; k < p.pairs; ++k) square[cells.own[k]] += grad[k];
  memset(out, 0, p.count * p.width * sizeof(float));
  for (int64_t i = 0; i < p.count; ++i)
    for (int64_t j = 0; j < p.count; ++j) {
      const float own = square[i * cells.stride + j], mirrored = square[j * cells.stride + i], *vector = vectors + j * p.width;
      for (int64_t c = 0; c < p.width; ++c) out[i * p.width + c] += own * vector[c] + mirrored * vector[c];
    }
  memset(square, 0, cells.stride * p.count * sizeof(float));
}

EXPORT int64_t pair_gradients(const Pairs* pairs, const float* grad, int64_t grad_stride, float* out, int64_t threads) {
  const Pairs p = *pairs;
  return each_sample(p, threads, [=](int64_t sample, const Cells cells, float* both) {
    const float* own = grad + sample * grad_stride;
    if (cells.distinct) {
      _Pragma("GCC unroll 4") for (int64_t k = 0; k < p.pairs; ++k) both[cells.own[k]] = both[cells.mirrored[k]] = own[k];
    } else {
      memset(both, 0, cells.stride * p.count * sizeof(float));
      for (int64_t k = 0; k < p.pairs; ++k) {
        both[cells.own[k]] += own[k];
        both[cells.mirrored[k]] += own[k];
      }
    }
    const int64_t at = sample * p.count * p.width;
    const Product product = {p.count, p.width, p.count, {both, cells.stride}, {p.vectors + at, p.width}, out + at, p.width};
    for (int64_t first = 0; first < p.width; first += WIDEST)
      multiply_block(product, {0, p.count, first, min(first + WIDEST, p.width)}, both + cells.stride * p.count);
    // An infinity in any vector reaches every row of the result, so the first row tells.
    int finite = true;
    for (int64_t c = 0; c < min(p.count, 1) * p.width; ++c) finite &= is_finite(out[at + c]);
    if (!finite) multiply_unmirrored(p, cells, own, p.vectors + at, both, out + at);
  });
}
