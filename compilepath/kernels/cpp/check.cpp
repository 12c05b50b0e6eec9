// Checks a batch and finds where its bags and features begin.

// A row of `TableSet.locate`.
struct Located {
  int64_t key, inverse_row, rows;
};

template <typename T>
static bool all_below(const T* values, int64_t count, int64_t end) {
  // A value is outside when it or its distance to the last row is negative.
  int64_t signs = 0;
  for (int64_t i = 0; i < count; ++i) signs |= (int64_t)values[i] | (int64_t)((uint64_t)end - 1 - (int64_t)values[i]);
  return signs >= 0;
}

static bool counts_up(const int64_t* values, int64_t count) {
  int64_t differences = 0;
  for (int64_t i = 0; i < count; ++i) differences |= values[i] ^ i;
  return !differences;
}

template <typename T>
static bool find_starts(const T* lengths, int64_t bags, int64_t ids, int64_t* offsets) {
  if (!all_below(lengths, bags, ids + 1)) return false;
  uint64_t total = offsets[0] = 0, reached = 0;  // a total cannot wrap around without passing through the top bit
  for (int64_t bag = 0; bag < bags; ++bag) reached |= offsets[bag + 1] = total += lengths[bag];
  return total == (uint64_t)ids && !(reached >> 63);
}

static bool find_first_bags(const int64_t* bags_per_key, int64_t ranks, int64_t keys, int64_t bags, int64_t* first) {
  if (!all_below(bags_per_key, keys * ranks, bags + 1)) return false;
  first[0] = 0;
  for (int64_t key = 0; key < keys; ++key) {
    int64_t count = bags_per_key ? 0 : bags / keys;
    for (int64_t rank = 0; rank < ranks && count <= bags; ++rank) count += bags_per_key[key * ranks + rank];
    if (count > bags - first[key]) return false;
    first[key + 1] = first[key] + count;
  }
  return first[keys] == bags;
}

EXPORT int64_t check(const void* ids, int64_t id_bytes, int64_t id_count, const void* lengths, int64_t length_bytes,
                     int64_t bags, const int64_t* bags_per_key, int64_t ranks, int64_t keys, const int64_t* inverse,
                     int64_t expanded, int64_t aligned, int64_t samples, const Located* features,
                     int64_t feature_count, int64_t* offsets, Slot* extents, int64_t threads) {
  static thread_local Scratch<int64_t> scratch;
  int64_t* first_bags = scratch.reserve(keys + 1);
  if (!first_bags) return OUT_OF_MEMORY;
  bool valid = find_first_bags(bags_per_key, ranks, keys, bags, first_bags) &&
               (length_bytes == 8 ? find_starts((const int64_t*)lengths, bags, id_count, offsets)
                                  : find_starts((const int32_t*)lengths, bags, id_count, offsets));
  if (!valid) return BAD_BATCH;

#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(&& : valid) if (id_count > 65536)
  for (int64_t f = 0; f < feature_count; ++f) {
    const Located& feature = features[f];
    int64_t first = first_bags[feature.key], count = first_bags[feature.key + 1] - first;
    extents[f] = {first, count, feature.inverse_row};
    int64_t begin = offsets[first], size = offsets[first + count] - begin;
    valid = valid && (id_bytes == 8 ? all_below((const int64_t*)ids + begin, size, feature.rows)
                                    : all_below((const int32_t*)ids + begin, size, feature.rows));
    const int64_t* bag_of = inverse + feature.inverse_row * samples;
    if (aligned) valid = valid && (expanded ? all_below(bag_of, samples, count) : count == samples);
    else if (expanded) valid = valid && count == samples && counts_up(bag_of, samples);
  }
  return valid ? OK : BAD_BATCH;
}

// Optimizers keep one step count per parameter, each in a tensor of its own. One call serves them all.
EXPORT int64_t advance(float* const* counts, int64_t count, int64_t by) {
  for (int64_t i = 0; i < count; ++i) *counts[i] += by;
  return OK;
}
