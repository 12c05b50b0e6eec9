// Cuts a product into blocks for threads to take, and chooses how to multiply them.

// Waking other threads costs about as much as this many multiplications.
constexpr int64_t PARALLEL_PRODUCTS = 1 << 17;

struct Blocks {
  const Product& product;
  bool sparse;
  int64_t tiles, unit, units, down, across;  // cuts across fall between units of columns

  Blocks(const Product& p, int64_t threads) : product(p), sparse(has_many_zeros(p)) {
    tiles = (p.rows + TILE_ROWS - 1) / TILE_ROWS;
    unit = sparse ? BAND : PANEL;
    units = (p.columns + unit - 1) / unit;
    across = sparse ? units : (units * PANEL + WIDEST - 1) / WIDEST;
    down = (tiles * TILE_ROWS + MOST_ROWS - 1) / MOST_ROWS;
    // A cut across packs nothing twice, so those come first, down to half the widest.
    const int64_t wanted = threads > 1 ? 2 * threads : 1;
    if (!sparse && across * down < wanted) across = (2 * units * PANEL + WIDEST - 1) / WIDEST;
    if (across && across * down < wanted) down = most(down, least(tiles / 4, (threads + across - 1) / across));
  }

  int64_t count() const { return down * across; }

  // False when memory has run out.
  bool multiply(int64_t index, Room& room) const {
    const int64_t i = index / across, j = index % across;
    const Block block = {tiles * i / down * TILE_ROWS, least(product.rows, tiles * (i + 1) / down * TILE_ROWS),
                         units * j / across * unit, least(product.columns, units * (j + 1) / across * unit)};
    if (sparse && block.end - block.first >= LANES) return multiply_sparse_block(product, block, room);
    float* floats = room.floats.reserve(ROOM_TO_PACK);
    if (floats) multiply_block(product, block, floats);
    return floats;
  }
};

// For a new product.
static Room& own_room() {
  static thread_local Room room;
  room.bits_of = nullptr;
  return room;
}
