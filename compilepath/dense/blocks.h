// Cuts a product into blocks for threads to take, and chooses how to multiply them.

// Waking other threads costs about as much as this many multiplications.
constexpr int64_t PARALLEL_PRODUCTS = 1 << 17;

// A weight's gradient sums over the batch. It does so in float32 for this many samples, and in float64 from there on.
constexpr int64_t SPAN = 4096;

static bool multiply_any_block(const Product& p, const Block& block, bool sparse, Room& room);

// For a transposed `left` and a plain `right`. Touches `out` and `row_sums` once, when the sums are whole.
static bool multiply_in_spans(const Product& p, const Block& block, bool sparse, Room& room) {
  const int64_t rows = block.bottom - block.top, columns = block.end - block.first;
  const int64_t spans = (p.depth + SPAN - 1) / SPAN, cells = rows * columns;
  const bool sums_rows = p.row_sums && block.first == 0;
  const int64_t size = cells + sums_rows * rows;
  float* sums = room.span.reserve(size);
  double* totals = room.totals.reserve(spans > 1 ? size : 0);
  if (!sums || !totals) return false;
  for (int64_t span = 0; span < spans; ++span) {
    const int64_t top = p.depth * span / spans, depth = p.depth * (span + 1) / spans - top;
    const Matrix left = {p.left.data + top * p.left.stride + block.top, p.left.stride, true};
    const Matrix right = {p.right.data + top * p.right.stride + block.first, p.right.stride};
    Product part = {rows, columns, depth, left, right, sums, columns};
    part.row_sums = sums_rows ? sums + cells : nullptr;
    const bool enough_memory = multiply_any_block(part, {0, rows, 0, columns}, sparse, room);
    room.bits_of = nullptr;
    if (!enough_memory) return false;
    if (spans > 1)
      for (int64_t i = 0; i < size; ++i) sums[i] = totals[i] = (span ? totals[i] : 0) + sums[i];
  }
  auto write = [adds = p.adds](float* __restrict to, const float* __restrict from, int64_t count, float scale) {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i] * scale + (adds ? to[i] : 0);
  };
  for (int64_t i = 0; i < rows; ++i)
    write(p.out + (block.top + i) * p.out_stride + block.first, sums + i * columns, columns, p.scale);
  if (sums_rows) write(p.row_sums + block.top, sums + cells, rows, p.row_scale);
  return true;
}

// False when memory has run out.
static bool multiply_any_block(const Product& p, const Block& block, bool sparse, Room& room) {
  if (p.left.transposed && p.depth > SPAN) return multiply_in_spans(p, block, sparse, room);
  if (sparse && block.end - block.first >= LANES && multiply_sparse_block(p, block, room)) return true;
  if (p.adds && p.depth > DEPTH) return multiply_in_spans(p, block, false, room);
  float* floats = room.floats.reserve(ROOM_TO_PACK);
  if (floats) multiply_block(p, block, floats);
  return floats;
}

struct Blocks {
  const Product& product;
  bool sparse;
  int64_t tiles, unit, units, down, across;  // cuts across fall between units of columns

  Blocks(const Product& p, int64_t threads) : product(p), sparse(has_many_zeros(p)) {
    tiles = (p.rows + TILE_ROWS - 1) / TILE_ROWS;
    unit = sparse ? BAND : PANEL;
    units = (p.columns + unit - 1) / unit;
    across = sparse ? units : (units * PANEL + WIDEST - 1) / WIDEST;
    down = (tiles * TILE_ROWS + MAX_ROWS - 1) / MAX_ROWS;
    // A cut across packs nothing twice, so those come first, down to half the widest.
    const int64_t wanted = threads > 1 ? 2 * threads : 1;
    if (!sparse && across * down < wanted) across = (2 * units * PANEL + WIDEST - 1) / WIDEST;
    if (across && across * down < wanted) down = max(down, min(tiles / 4, (threads + across - 1) / across));
  }

  int64_t count() const { return down * across; }

  // False when memory has run out.
  bool multiply(int64_t index, Room& room) const {
    const int64_t i = index / across, j = index % across;
    const Block block = {tiles * i / down * TILE_ROWS, min(product.rows, tiles * (i + 1) / down * TILE_ROWS),
                         units * j / across * unit, min(product.columns, units * (j + 1) / across * unit)};
    return multiply_any_block(product, block, sparse, room);
  }
};

// For a new product.
static Room& own_room() {
  static thread_local Room room;
  room.bits_of = nullptr;
  return room;
}
