// Skips the lines of a table that have come to rest, and writes a line's state only when it has a gradient.

constexpr int LINES_IN_FLIGHT = 32;
constexpr int STEPS_BETWEEN_TRIES = 8;  // a try costs as much arithmetic as a step

// Copies of the state of lines that move with no gradient, side by side. Each step then seeks only their weights.
struct Pack {
  int32_t count;
  struct { uint16_t line, written; } entries[PACKED_LINES];  // `line` counts from the task's first
  Element state[PACKED_LINES][STATE_ROOM][DIM];
};
static_assert(sizeof(Pack) == 4 * PACK_WORDS || sizeof(Element) != 4);

INLINE bool rests(const Table& table) { return table.clock && table.clock->is_on; }
INLINE bool has_bit(const uint64_t* bits, int64_t index) { return bits[index / 64] >> index % 64 & 1; }
INLINE void set_bit(uint64_t* bits, int64_t index) { bits[index / 64] |= 1ull << index % 64; }

// Returns whether the line still moves.
INLINE bool step_without_gradient(Line& line, bool tries_to_rest, float headroom, const Numbers& numbers) {
  const bool moves = !tries_to_rest || line.moves(numbers.coefficients, headroom);
  line.step(zeros(), numbers.coefficients);
  return moves;
}

// Weight decay moves the lines that rest, too.
static void shrink_resting(const Table table, const Pack* pack, int64_t begin, int64_t end) {
  uint64_t stepped[TASK_LINES / 64];
  memcpy(stepped, table.moving + begin / 64, (end - begin + 63) / 64 * sizeof(uint64_t));
  for (int64_t k = 0; pack && k < pack->count; ++k) set_bit(stepped, pack->entries[k].line);
  const float factors[] = {(float)table.clock->shrink, 1};
  for (int64_t index = begin; index < end; ++index) {
    const int64_t at = index * DIM, left = elements_of(table) - at;
    Row weights = load_line(table.weights + at, left);
    multiply(weights, factors[has_bit(stepped, index - begin)]);
    store_line(table.weights + at, weights, left);
  }
}

// A line leaves the pack when it comes to rest or has a gradient.
static void step_packed(const Table table, Pack& pack, int64_t begin, bool tries_to_rest, const Numbers numbers) {
  const Clock& clock = *table.clock;
  const float headroom = clock.headroom;
  int64_t count = pack.count;
  const auto prefetch_line = [&](int64_t k) __attribute__((always_inline)) {
    prefetch(table.weights + (begin + pack.entries[k].line) * DIM);
    for (int s = 0; s < STATES; ++s) prefetch(pack.state[k][s]);
  };
  for (int64_t k = count - 1; k >= max(count - LINES_IN_FLIGHT, 0); --k) prefetch_line(k);
  for (int64_t k = count - 1; k >= 0; --k) {
    prefetch_line(max(k - LINES_IN_FLIGHT, 0));
    const int64_t index = begin + pack.entries[k].line;
    if (!has_bit(table.moving, index)) {
      Line line(table, index, clock.decay[pack.entries[k].written], pack.state[k][0]);
      if (step_without_gradient(line, tries_to_rest, headroom, numbers)) continue;
    }
    pack.entries[k] = pack.entries[--count];
    memmove(pack.state[k], pack.state[count], sizeof pack.state[k]);
  }
  pack.count = count;
}

static void step_moving(const Table table, Gradient gradient, int64_t begin, int64_t end, const Numbers numbers) {
  for (int64_t row = gradient.next; gradient.first_line(row) < end; ++row)
    for (int64_t index = max(gradient.first_line(row), begin); index <= min(gradient.last_line(row), end - 1); ++index)
      set_bit(table.moving, index);

  const Clock& clock = *table.clock;
  const float headroom = clock.headroom;
  const bool tries_to_rest = ((int64_t)clock.steps + begin / TASK_LINES) % STEPS_BETWEEN_TRIES == 0;
  Pack* const pack = (begin + TASK_LINES) * DIM <= elements_of(table) ? table.packs + begin / TASK_LINES : nullptr;
  uint16_t moving[TASK_LINES];
  int64_t count = 0;
  for (int64_t word = begin; word < end; word += 64)
    for (uint64_t bits = table.moving[word / 64]; bits; bits &= bits - 1)
      if (word + __builtin_ctzll(bits) < end) moving[count++] = word - begin + __builtin_ctzll(bits);

  const auto prefetch_line = [&](int64_t k) __attribute__((always_inline)) {
    const int64_t index = begin + moving[k];
    prefetch(table.weights + index * DIM);
    for (int s = 0; s < STATES; ++s) prefetch(table.state[s] + index * DIM);
    prefetch(table.written + index);
  };
  for (int64_t k = 0; k < min(LINES_IN_FLIGHT, count); ++k) prefetch_line(k);
  if (clock.shrink != 1) shrink_resting(table, pack, begin, end);
  if (pack) step_packed(table, *pack, begin, tries_to_rest, numbers);

  for (int64_t k = 0; k < count; ++k) {
    prefetch_line(min(k + LINES_IN_FLIGHT, count - 1));
    const int64_t index = begin + moving[k];
    Line line(table, index, clock.decay[table.written[index]]);
    if (gradient.reaches(index)) {
      Row grad = gradient.take(index);
      multiply(grad, numbers.scale);
      line.step(grad, numbers.coefficients);
      line.store_state();
      table.written[index] = clock.steps + 1;
      continue;
    }
    if (step_without_gradient(line, tries_to_rest, headroom, numbers)) {
      if (!pack || pack->count == PACKED_LINES) continue;
      for (int s = 0; s < STATES; ++s) store(pack->state[pack->count][s], load(table.state[s] + line.at));
      pack->entries[pack->count++] = {moving[k], table.written[index]};
    }
    table.moving[index / 64] &= ~(1ull << index % 64);
  }
}
