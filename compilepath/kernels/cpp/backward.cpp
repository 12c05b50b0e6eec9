// Merges each table's gradient rows and acts on them.
//
// A table's ids are sorted stably, so a row's gradient is summed in batch order whatever the number of threads.

#if STATE_TYPE == FLOAT32
typedef float State;
#else
typedef Element State;
#endif
enum { L2 = 1, DECOUPLED };

// Rows of `TargetGroup.tables` and `TargetGroup.uses`.
struct Table {
  Element* weights;
  State *first_state, *second_state;
  int64_t rows, first_use, uses, index, rows_before;
};
struct Use {
  int64_t call, feature, column, mean, table, copy;
};

// See `UpdateArgs`.
struct Coefficients {
  float rate, epsilon, first_share, second_share, sign;
#if STOCHASTIC || DECAY || LIMITS_NORM
  float decay, max_norm, seed, count;
#else
  static constexpr float decay = 0, max_norm = 0, seed = 0, count = 0;
#endif
};

// Copies the gradient of a feature's bags to `staged`, one after another. In the batch's gradient they lie a whole
// sample apart, which maps them to the same few cache sets.
static void stage(const Call& call, const Slot& extent, int64_t column, bool mean, float* staged) {
  const float* grad = call.first_row(extent, column);
  const int64_t stride = call.row_stride();
  if (VARIABLE && (call.inverse || !call.samples)) {  // with no samples there may be bags, but `inverse` is null
    const int64_t* inverse = call.inverse + extent.inverse_row * call.samples;
    memset(staged, 0, extent.bags * DIM * sizeof(float));
    for (int64_t sample = 0; sample < call.samples; ++sample) {
      prefetch_row(grad + (sample + 8) * stride);
      Row sum = load(staged + inverse[sample] * DIM);
      add_scaled(sum, grad + sample * stride, 1.0f);
      store(staged + inverse[sample] * DIM, sum);
    }
  } else {
    for (int64_t bag = 0; bag < extent.bags; ++bag) {
      prefetch_row(grad + (bag + 8) * stride);
      store(staged + bag * DIM, load(grad + bag * stride));
    }
  }
  if (OUTPUT_TYPE == FLOAT32 && !(MEAN && mean)) return;
  const int64_t* offsets = call.offsets + extent.first_bag;
  for (int64_t bag = 0; bag < extent.bags; ++bag) {
    Row row = load(staged + bag * DIM);
    round_to_output_type(row);
    if (MEAN && mean) multiply(row, 1.0f / max(offsets[bag + 1] - offsets[bag], 1));
    store(staged + bag * DIM, row);
  }
}

static float* room_to_stage(int64_t bags) {
  static thread_local Scratch<float> memory;
  return memory.reserve(bags * DIM);
}

#if ACTION == 1  // WEIGHT_GRADIENT

EXPORT int64_t weight_gradient(const Call* the_call, const Feature* features, int64_t feature_count, float* out,
                               int64_t threads) {
  const Call& call = *the_call;
  bool enough_memory = true;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(&& : enough_memory)
  for (int64_t first = 0; first < feature_count; ++first) {
    if (features[first].copy) continue;
    for (int64_t f = first; f == first || (f < feature_count && features[f].copy); ++f) {
      const Feature& feature = features[f];
      const Slot& extent = call.extents[feature.index];
      float* staged = room_to_stage(extent.bags);
      enough_memory = enough_memory && staged;
      if (!staged) break;
      stage(call, extent, feature.column, feature.mean, staged);
      const int64_t* offsets = call.offsets + extent.first_bag;
      const int64_t last = offsets[extent.bags] - 1;
      for (int64_t bag = 0; bag < extent.bags; ++bag) {
        const Row grad = load(staged + bag * DIM);
        for (int64_t k = offsets[bag]; k < offsets[bag + 1]; ++k) {
          prefetch_row(feature.table + (int64_t)call.ids[min(k + AHEAD, last)] * DIM);
          out[k] += dot(grad, load(feature.table + (int64_t)call.ids[k] * DIM));
        }
      }
    }
  }
  return enough_memory ? OK : OUT_OF_MEMORY;
}

#else

INLINE float read_element(const State* from) {
  State lanes[LANES] = {*from};
  return load_piece(lanes)[0];
}

INLINE void write_element(State* to, float value) {
  State lanes[LANES];
  store_piece(lanes, Floats{value});
  *to = lanes[0];
}

constexpr bool UPDATES = ACTION != SQUARED_NORM && ACTION != COLLECT;
constexpr bool IS_ADAM = ACTION == SPARSE_ADAM || ACTION == PARTIAL_ROWWISE_ADAM;

INLINE void prefetch_for_update(const Table& table, int64_t id) {
  if (!UPDATES) return;
  prefetch_row(table.weights + id * DIM);
  if (ACTION == ROWWISE_ADAGRAD) prefetch(table.first_state + id);
  if (ACTION == ADAGRAD || IS_ADAM) prefetch_row(table.first_state + id * DIM);
  if (ACTION == SPARSE_ADAM) prefetch_row(table.second_state + id * DIM);
  if (ACTION == PARTIAL_ROWWISE_ADAM) prefetch(table.second_state + id);
}

INLINE void update(const Table& table, int64_t id, Row grad, const Coefficients& c) {
  const int64_t at = id * DIM;
  Row row = load(table.weights + at);
  if (DECAY == L2) EACH_PIECE(p) grad.piece[p] += c.decay * row.piece[p];
  if (DECAY == DECOUPLED) EACH_PIECE(p) row.piece[p] -= c.decay * row.piece[p];
  if (ACTION == SGD) {
    EACH_PIECE(p) row.piece[p] -= c.rate * grad.piece[p];
  } else if (ACTION == ROWWISE_ADAGRAD) {
    const float sum = read_element(table.first_state + id) + dot(grad, grad) * (1.0f / DIM);
    write_element(table.first_state + id, sum);
    const float rate = c.rate / (__builtin_sqrtf(sum) + c.epsilon);
    EACH_PIECE(p) row.piece[p] -= rate * grad.piece[p];
  } else if (ACTION == ADAGRAD) {
    Row sum = load(table.first_state + at);
    EACH_PIECE(p) {
      sum.piece[p] += grad.piece[p] * grad.piece[p];
      row.piece[p] -= c.rate * grad.piece[p] / (square_root(sum.piece[p]) + c.epsilon);
    }
    store(table.first_state + at, sum);
  } else if (ACTION == SPARSE_ADAM) {
    Row mean = load(table.first_state + at), square = load(table.second_state + at);
    EACH_PIECE(p) {
      mean.piece[p] += (grad.piece[p] - mean.piece[p]) * c.first_share;
      square.piece[p] += (grad.piece[p] * grad.piece[p] - square.piece[p]) * c.second_share;
      row.piece[p] -= c.rate * mean.piece[p] / (square_root(square.piece[p]) + c.epsilon);
    }
    store(table.first_state + at, mean);
    store(table.second_state + at, square);
  } else if (ACTION == PARTIAL_ROWWISE_ADAM) {
    float square = read_element(table.second_state + id);
    square += (dot(grad, grad) * (1.0f / DIM) - square) * c.second_share;
    write_element(table.second_state + id, square);
    const float rate = c.rate / (__builtin_sqrtf(square) + c.epsilon);
    Row mean = load(table.first_state + at);
    EACH_PIECE(p) {
      mean.piece[p] += (grad.piece[p] - mean.piece[p]) * c.first_share;
      row.piece[p] -= rate * mean.piece[p];
    }
    store(table.first_state + at, mean);
  }
  if (LIMITS_NORM) {
    const float norm = __builtin_sqrtf(dot(row, row));
    if (norm > c.max_norm) multiply(row, c.max_norm / norm);
  }
  if (STOCHASTIC) round_stochastically(row, c.seed, c.count, table.rows_before + id);
  store(table.weights + at, row);
}

INLINE int bits_for(int64_t count) { return count > 1 ? 64 - __builtin_clzll(count - 1) : 0; }

// A stable radix sort on `bits` bits from `shift` up. Unlike a hash table it has no branch to mispredict, and it
// leaves rows in memory order. Returns the buffer that holds the result.
static uint64_t* sort(uint64_t* entries, uint64_t* spare, int64_t count, int shift, int bits) {
  constexpr int WIDEST = 11;
  const int widest = min(WIDEST, max(bits_for(count), 4)), passes = (bits + widest - 1) / widest;
  for (int pass = 0; pass < passes; ++pass) {
    const int digit = (bits + passes - 1) / passes, low = shift + pass * digit;
    if (low >= shift + bits) break;
    const uint64_t mask = (1 << digit) - 1;
    int64_t next[1 << WIDEST];
    memset(next, 0, sizeof(int64_t) << digit);
    for (int64_t k = 0; k < count; ++k) ++next[entries[k] >> low & mask];
    for (int64_t bucket = 0, total = 0; bucket <= (int64_t)mask; ++bucket) {
      const int64_t size = next[bucket];
      next[bucket] = total;
      total += size;
    }
    for (int64_t k = 0; k < count; ++k) spare[next[entries[k] >> low & mask]++] = entries[k];
    uint64_t* sorted = spare;
    spare = entries;
    entries = sorted;
  }
  return entries;
}

// The rows of one table that fall to `part` of `parts`.
struct Task {
  const Table* table;
  int64_t ids, bags, part, parts;
  double squared_norm;
  Collected* collected;
};

struct Weighted {
  int64_t bag;
  float weight;
};

INLINE void add_source(Row& sum, const float* staged, const Weighted* weighted, int64_t source) {
  if (WEIGHTED) add_scaled(sum, staged + weighted[source].bag * DIM, weighted[source].weight);
  else add_scaled(sum, staged + source * DIM, 1.0f);
}

// Eager sums a row's gradient for each feature and then adds those. One running sum through all of them gathers more
// rounding, which matters from about this many terms.
constexpr uint64_t LONG_RUN = 256;

// `use_ends` has the source after each use's last.
__attribute__((noinline)) static void sum_by_use(const uint64_t* entry, const uint64_t* end, uint64_t source_mask,
                                                 const uint64_t* use_ends, const float* staged,
                                                 const Weighted* weighted, float* out) {
  Row total = zeros();
  for (; entry < end; ++use_ends) {
    Row sum = zeros();
    for (; entry < end && (*entry & source_mask) < *use_ends; ++entry)
      add_source(sum, staged, weighted, *entry & source_mask);
    EACH_PIECE(p) total.piece[p] += sum.piece[p];
  }
  store(out, total);
}

// Clipping by a norm that is NaN turns eager's whole gradient to NaN, in the rows outside the batch too.
static void update_every_row(const Table& table, const Coefficients& c, float scale) {
  Row grad = zeros();
  multiply(grad, scale);
  for (int64_t id = 0; id < table.rows; ++id) update(table, id, grad, c);
}

template <bool SEVERAL_USES>
static bool merge_table(const Call* calls, const Use* uses, Task& task, const Coefficients c, float scale) {
  static thread_local Scratch<uint64_t> entry_memory;
  static thread_local Scratch<Weighted> weighted_memory;
  const Table table = *task.table;
  float* staged = room_to_stage(task.bags + 1);
  uint64_t* entries = entry_memory.reserve(2 * (task.ids + 1) + table.uses);
  Weighted* weighted = weighted_memory.reserve(WEIGHTED ? task.ids + 1 : 0);
  if (!staged || !entries || !weighted) return false;
  uint64_t* use_ends = entries + 2 * (task.ids + 1);
  float* long_sum = staged + task.bags * DIM;

  // An entry holds the id above the staged bag it came from, or above its index in `weighted`.
  const int shift = bits_for(WEIGHTED ? task.ids : task.bags);
  const uint64_t part = task.part, parts = task.parts;
  // A few rows all fit in cache, so they can arrive during the sort. With 256 ids a table that saves a fifth on Zen 5.
  const bool fetches_early = parts == 1 && task.ids * LINES_PER_ROW <= 1024;
  int64_t count = 0, staged_bags = 0;
  for (const Use* use = uses + table.first_use; use < uses + table.first_use + table.uses; ++use) {
    const Call& call = calls[use->call];
    const Slot extent = call.extents[use->feature];
    stage(call, extent, use->column, use->mean, staged + staged_bags * DIM);
    const int64_t* offsets = call.offsets + extent.first_bag;
    for (int64_t bag = 0; bag < extent.bags; ++bag, ++staged_bags)
      for (int64_t k = offsets[bag], end = offsets[bag + 1]; k < end; ++k) {
        const uint64_t id = call.ids[k];
        entries[count] = id << shift | (WEIGHTED ? count : staged_bags);
        if (fetches_early) prefetch_for_update(table, id);
        if (WEIGHTED) weighted[count] = {staged_bags, call.weights ? call.weights[k] : 1.0f};
        // Blocks of 16 rows are dealt out by a hash, so that threads share no cache line of row-wise state.
        count += parts == 1 || ((uint32_t)((id >> 4) * 2654435761u) * parts >> 32) == part;
      }
    if (SEVERAL_USES) use_ends[use - uses - table.first_use] = WEIGHTED ? count : staged_bags;
  }

  uint64_t* spare = entries + task.ids + 1;
  const uint64_t* sorted = sort(entries, spare, count, shift, bits_for(table.rows));
  uint64_t* run_starts = sorted == entries ? spare : entries;
  int64_t runs = 0;
  uint64_t previous = ~0ull;
  for (int64_t k = 0; k < count; ++k) {
    run_starts[runs] = k;
    runs += sorted[k] >> shift != previous;
    previous = sorted[k] >> shift;
  }
  run_starts[runs] = count;

  const uint64_t source_mask = (1ull << shift) - 1;
  for (int64_t run = 0; !fetches_early && run < min(AHEAD, runs); ++run)
    prefetch_for_update(table, sorted[run_starts[run]] >> shift);
  for (int64_t run = 0; run < runs; ++run) {
    if (!fetches_early) prefetch_for_update(table, sorted[run_starts[min(run + AHEAD, runs - 1)]] >> shift);
    Row grad = zeros();
    uint64_t k = run_starts[run];
    const int64_t id = sorted[k] >> shift;
    const uint64_t end = run_starts[run + 1];
    if (SEVERAL_USES && end - k > LONG_RUN) {
      sum_by_use(sorted + k, sorted + end, source_mask, use_ends, staged, weighted, long_sum);
      grad = load(long_sum);
    } else {
      for (; k < end; ++k) add_source(grad, staged, weighted, sorted[k] & source_mask);
    }
    multiply(grad, scale * c.sign);
    round_to_output_type(grad);
    if (UPDATES) update(table, id, grad, c);
    if (ACTION == SQUARED_NORM) task.squared_norm += dot(grad, grad);
    if (ACTION == COLLECT) {
      task.collected->ids[run] = id;
      store(task.collected->sums + run * DIM, grad);
    }
  }
  if (ACTION == COLLECT) task.collected->count = runs;
  return true;
}

// The memory is this thread's until its next call.
static bool make_room_to_collect(Task* tasks, int64_t count, Collected* collected) {
  static thread_local Scratch<int64_t> id_memory;
  static thread_local Scratch<float> sum_memory;
  int64_t rows = 0;
  for (int64_t t = 0; t < count; ++t) rows += min(tasks[t].ids, tasks[t].table->rows);
  if (!id_memory.reserve(rows) || !sum_memory.reserve(rows * DIM)) return false;
  for (int64_t t = 0, first = 0; t < count; first += min(tasks[t].ids, tasks[t].table->rows), ++t)
    *(tasks[t].collected = collected + t) = {id_memory.data + first, sum_memory.data + first * DIM, 0};
  return true;
}

static int heaviest_first(const void* a, const void* b) {
  const Task &x = *(const Task*)a, &y = *(const Task*)b;
  // Tasks of like weight keep their order: neighbours share cache lines of the gradient.
  const int lighter = bits_for(y.ids / y.parts) / 2 - bits_for(x.ids / x.parts) / 2;
  return lighter ? lighter : x.table != y.table ? (x.table < y.table ? -1 : 1) : (int)(x.part - y.part);
}

// `out` is a sum to add the squared norm to, or a `Collected` for each table.
EXPORT int64_t merge(const Call* calls, const Table* tables, int64_t table_count, const Use* uses,
                     const Coefficients* coefficients, const float* scale, void* out, int64_t threads) {
  if (UPDATES && !IS_ADAM && scale && !is_finite(*scale)) {
    for (int64_t t = 0; t < table_count; ++t) update_every_row(tables[t], coefficients[tables[t].index], *scale);
    return OK;
  }
  static thread_local Scratch<Task> task_memory;
  Task* tasks = task_memory.reserve(table_count + threads);
  if (!tasks) return OUT_OF_MEMORY;
  int64_t work = 0;
  for (int64_t t = 0; t < table_count; ++t) {
    tasks[t] = {tables + t, 0, 0, 0, 1, 0, nullptr};
    for (const Use* use = uses + tables[t].first_use; use < uses + tables[t].first_use + tables[t].uses; ++use) {
      const Slot& extent = calls[use->call].extents[use->feature];
      tasks[t].ids += calls[use->call].id_count(extent);
      tasks[t].bags += extent.bags;
    }
    work += tasks[t].ids;
  }
  if (work * PIECES < PARALLEL_WORK / 4) threads = 1;
  if (ACTION == COLLECT && !make_room_to_collect(tasks, table_count, (Collected*)out)) return OUT_OF_MEMORY;

  // A table that outweighs one thread's share is split by row, unless its sum or its list would depend on that.
  int64_t task_count = table_count;
  for (int64_t t = 0; t < table_count && UPDATES; ++t) {
    const int64_t parts = tasks[t].parts = max(1, (tasks[t].ids * threads + work / 2) / max(work, 1));
    for (int64_t part = 1; part < parts; ++part) (tasks[task_count++] = tasks[t]).part = part;
  }
  qsort(tasks, task_count, sizeof(Task), heaviest_first);

  bool enough_memory = true;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(&& : enough_memory)
  for (int64_t t = 0; t < task_count; ++t) {
    const auto merge_one = tasks[t].table->uses > 1 ? merge_table<true> : merge_table<false>;
    if (tasks[t].ids && !merge_one(calls, uses, tasks[t], coefficients[tasks[t].table->index], scale ? *scale : 1.0f))
      enough_memory = false;
  }

  double total = 0;
  for (int64_t t = 0; t < task_count; ++t) total += tasks[t].squared_norm;
  if (ACTION == SQUARED_NORM) *(float*)out += total;
  return enough_memory ? OK : OUT_OF_MEMORY;
}

#endif
