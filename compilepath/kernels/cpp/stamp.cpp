// Digests some words of each of many objects, and lists those whose digest differs from the last time.

// As in `_compat/layouts.py`.
struct Read {
  int64_t address, offset;
};

constexpr int64_t BLOCK = 16;  // objects whose cache misses overlap
constexpr int64_t MAX_READS = 40;  // as in `_compat/layouts.py`

// `objects` is padded with two blocks of nulls. Returns how many are `changed`.
EXPORT int64_t restamp(const uint64_t* objects, int64_t count, const Read* reads, int64_t read_count, uint64_t* digests,
                       int64_t* changed) {
  int64_t found = 0;
  for (int64_t first = 0; first < count; first += BLOCK) {
    uint64_t words[MAX_READS + 1][BLOCK], digest[BLOCK];
    for (int64_t i = 0; i < BLOCK; ++i) {
      words[0][i] = digest[i] = objects[first + i];
      prefetch((const char*)objects[first + BLOCK + i] + reads[0].offset);
    }
    for (int64_t r = 0; r < read_count; ++r) {
      const Read read = reads[r];
      for (int64_t i = 0; i < BLOCK; ++i) {
        const uint64_t address = words[read.address][i];
        const uint64_t word = words[r + 1][i] = address ? *(const uint64_t*)(address + read.offset) : 0;
        // Each step can be undone, so a change to one word always shows.
        const uint64_t mixed = (digest[i] ^ word) * 0x9e3779b97f4a7c15;
        digest[i] = mixed ^ mixed >> 32;
      }
    }
    for (int64_t i = first; i < min(first + BLOCK, count); ++i)
      if (digests[i] != digest[i - first]) digests[i] = digest[i - first], changed[found++] = i;
  }
  return found;
}
