// What a score program works on.

constexpr int64_t QUERIES = 32, KEYS = 64;  // a tile of cells

struct Operand {
  const void* data;
  int64_t size;
  int64_t grad_offset;  // where its gradient starts among a thread's sums
};

// Addresses were proven to be in range, but an overflow in the model's own integers could still break that.
template <typename T>
INLINE T in_range(T address, const Operand& operand) {
  return min_of<T>(max_of<T>(address, 0), sizeof(T) == 4 ? min(operand.size - 1, INT32_MAX) : operand.size - 1);
}

struct Tile {
  const Operand* operands;
  const int64_t* sizes;
  int64_t sample, head, first_query, queries, first_key, keys;
  const float *log_sums, *row_grads;  // of these queries
  double* operand_grads;
};

#define EACH_KEY for (int lane = 0; lane < KEYS; ++lane)

// The score program. Both turn `scores` into its results, and the second also turns the weights' `grads` into the scores'.
ROUNDED static void weigh(const Tile& tile, float* __restrict scores);
ROUNDED static void differentiate(const Tile& tile, float* __restrict scores, float* __restrict grads);
