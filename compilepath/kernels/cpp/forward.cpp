// Pools bags straight into their columns of the output.

#if POOLED_TYPE == FLOAT32
typedef float Pooled;
#else
typedef uint16_t Pooled;
#endif

INLINE void write_pooled(Pooled* out, const Row& sum) {
  EACH_PIECE(p) {
#if POOLED_TYPE == FLOAT32
    const Floats piece = rounded<OUTPUT_TYPE>(sum.piece[p]);
#else
    const Halves piece = narrow<POOLED_TYPE>(rounded<OUTPUT_TYPE == POOLED_TYPE ? FLOAT32 : OUTPUT_TYPE>(sum.piece[p]));
#endif
    memcpy(out + offset_of(p), &piece, sizeof piece);
  }
}

// A run of one feature's bags.
struct Task {
  const Feature* feature;
  int64_t begin, end;
  Pooled* out;  // where the feature's first bag goes
};

static void pool_bags(const Call& call, const Task& task, int64_t out_stride) {
  const Element* table = task.feature->table;
  const Id* ids = call.ids;
  const int64_t* offsets = call.offsets + call.extents[task.feature->index].first_bag;
  const int64_t last = offsets[task.end] - 1;
  int64_t k = offsets[task.begin];
  for (int64_t early = k; early <= min(k + AHEAD - 1, last); ++early) prefetch_stored(row_at(table, ids[early]));
  for (int64_t bag = task.begin; bag < task.end; ++bag) {
    Pooled* out = task.out + bag * out_stride;
    if (!VARIABLE) prefetch_row(out + 4 * out_stride);
    const int64_t end = offsets[bag + 1], length = end - k;
    Row sum = zeros();
    for (; k < end; ++k) {
      prefetch_stored(row_at(table, ids[min(k + AHEAD, last)]));
      add_stored(sum, row_at(table, ids[k]), WEIGHTED ? call.weights[k] : 1.0f);
    }
    if (MEAN && task.feature->mean && length > 1) multiply(sum, 1.0f / length);
    write_pooled(out, sum);
  }
}

EXPORT int64_t pool(const Call* the_call, const Feature* features, int64_t feature_count, int64_t threads) {
  const Call& call = *the_call;
  Pooled* const pooled = (Pooled*)call.pooled;
  int64_t work = 0, bags = 0;
  for (int64_t f = 0; f < feature_count; ++f) {
    const Slot& extent = call.extents[features[f].index];
    work += call.id_count(extent) + extent.bags;
    bags += extent.bags;
  }
  if ((work + VARIABLE * call.samples * feature_count) * PIECES < PARALLEL_WORK) threads = 1;

  // A feature is split only when it outweighs a fair share: kept whole, its hot rows stay in one core's cache.
  const int64_t shares = 4 * threads, share = work / shares + 1;
  static thread_local Scratch<Task> task_memory;
  static thread_local Scratch<Pooled> bag_memory;
  static thread_local Scratch<Pooled*> start_memory;
  Task* tasks = task_memory.reserve(feature_count + shares);
  Pooled* unexpanded = bag_memory.reserve(VARIABLE ? bags * DIM : 0);
  Pooled** bags_of = start_memory.reserve(feature_count);
  if (!tasks || !unexpanded || !bags_of) return OUT_OF_MEMORY;
  int64_t task_count = 0;
  for (int64_t f = 0; f < feature_count; ++f) {
    const Slot& extent = call.extents[features[f].index];
    bags_of[f] = VARIABLE ? unexpanded : pooled + (call.flat ? extent.inverse_row : features[f].column);
    if (VARIABLE) unexpanded += extent.bags * DIM;
    const int64_t parts = (call.id_count(extent) + extent.bags + share - 1) / share;
    for (int64_t part = 0; part < parts; ++part)
      tasks[task_count++] = {features + f, extent.bags * part / parts, extent.bags * (part + 1) / parts, bags_of[f]};
  }

#pragma omp parallel num_threads(threads)
  {
    // Neighbouring features share cache lines of the output, so a thread takes several at a time.
#pragma omp for schedule(dynamic, task_count / (2 * shares) + 1)
    for (int64_t t = 0; t < task_count; ++t) pool_bags(call, tasks[t], VARIABLE ? DIM : call.row_stride());

    if (VARIABLE) {
#pragma omp for schedule(static) nowait
      for (int64_t sample = 0; sample < call.samples; ++sample)
        for (int64_t f = 0; f < feature_count; ++f) {
          const int64_t bag = call.inverse[call.extents[features[f].index].inverse_row * call.samples + sample];
          Pooled* const out = pooled + sample * call.pooled_stride + features[f].column;
          memcpy(out, bags_of[f] + bag * DIM, DIM * sizeof(Pooled));
        }
    }
  }
  return OK;
}
