// Draws what `bernoulli_` draws from torch's Mersenne Twister, but a whole state at a time, so that it vectorises.

constexpr int64_t WORDS = 624, OFFSET = 397;

INLINE uint32_t twisted(uint32_t word, uint32_t next) {
  return ((word & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
}

INLINE void advance(uint32_t* state) {
  for (int64_t i = 0; i < WORDS - OFFSET; ++i) state[i] = state[i + OFFSET] ^ twisted(state[i], state[i + 1]);
  for (int64_t i = WORDS - OFFSET; i < WORDS - 1; ++i)
    state[i] = state[i + OFFSET - WORDS] ^ twisted(state[i], state[i + 1]);
  state[WORDS - 1] = state[OFFSET - 1] ^ twisted(state[WORDS - 1], state[0]);
}

INLINE uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= word << 7 & 0x9d2c5680;
  word ^= word << 15 & 0xefc60000;
  return word ^ word >> 18;
}

// An element takes two words, and is kept if their low 53 bits are below `limit`.
// Of `words`, the first `used` are spent. Returns how many are spent afterwards.
EXPORT int64_t draw_mask(uint64_t* words, int64_t used, int64_t limit, bool* __restrict mask, int64_t count) {
  uint32_t state[WORDS], drawn[WORDS + 1];
  for (int64_t i = 0; i < WORDS; ++i) state[i] = words[i];
  int64_t held = 0;  // 1 if an element's first word was the last of a state
  while (count) {
    if (used == WORDS) {
      advance(state);
      used = 0;
    }
    const int64_t taken = min(WORDS - used, 2 * count - held), pairs = (held + taken) / 2;
    for (int64_t i = 0; i < taken; ++i) drawn[held + i] = tempered(state[used + i]);
    for (int64_t i = 0; i < pairs; ++i) mask[i] = (int64_t(drawn[2 * i] & 0x1fffff) << 32 | drawn[2 * i + 1]) < limit;
    held = (held + taken) % 2;
    if (held) drawn[0] = drawn[2 * pairs];
    used += taken;
    mask += pairs;
    count -= pairs;
  }
  for (int64_t i = 0; i < WORDS; ++i) words[i] = state[i];
  return used;
}
