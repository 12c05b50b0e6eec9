// The recurrent part of a GRU, all steps in one parallel region for each pass. Every tensor is contiguous.

struct Gru {
  int64_t steps, samples, width;
  const float *weight, *bias;  // of the state; `bias` may be null
  float* states;               // [steps + 1, samples, width], from the first on
  float* gates;                // [steps, samples, 4 * width]: reset, update, the state's share of the new one, and that

  int64_t threads_of(int64_t threads) const { return 3 * samples * width * (width + 64) < PARALLEL_PRODUCTS ? 1 : threads; }
};

// `projected` has the inputs' share of the three gates.
EXPORT int64_t gru_forward(const Gru* given, const float* projected, int64_t threads) {
  const Gru gru = *given;
  const int64_t samples = gru.samples, width = gru.width;
  threads = gru.threads_of(threads);
  bool enough_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : enough_memory)
  for (int64_t first = 0; first < gru.steps * samples; first += samples) {
    share({samples, 3 * width, width, {gru.states + first * width, width}, {gru.weight, width, true},
           gru.gates + first * 4 * width, 4 * width, gru.bias},
          threads, enough_memory);
#pragma omp barrier
#pragma omp for
    for (int64_t row = first; row < first + samples; ++row) {
      const float *input = projected + row * 3 * width, *state = gru.states + row * width;
      float *gates = gru.gates + row * 4 * width, *next = gru.states + (row + samples) * width;
#pragma omp simd
      for (int64_t j = 0; j < 2 * width; ++j) gates[j] = sigmoid_of(input[j] + gates[j]);
#pragma omp simd
      for (int64_t j = 0; j < width; ++j) {
        const float fresh = gates[3 * width + j] = tanh_of(input[2 * width + j] + gates[j] * gates[2 * width + j]);
        next[j] = (state[j] - fresh) * gates[width + j] + fresh;
      }
    }
  }
  return enough_memory ? OK : OUT_OF_MEMORY;
}

// `grad` is that of all states.
EXPORT int64_t gru_backward(const Gru* given, const float* grad, float* projected_grad, float* first_grad,
                            float* weight_grad, float* bias_grad, int64_t threads) {
  const Gru gru = *given;
  const int64_t samples = gru.samples, width = gru.width, rows = gru.steps * samples;
  threads = gru.threads_of(threads);
  static thread_local Scratch<float> memory;
  float* const gate_grads = memory.reserve((3 * rows + samples) * width);  // of the state's share
  if (!gate_grads) return OUT_OF_MEMORY;
  // A state's gradient comes from the next state directly, and through that one's gates.
  float *const direct = first_grad, *const through_gates = gate_grads + 3 * rows * width;
  for (int64_t k = 0; k < samples * width; ++k) direct[k] = through_gates[k] = 0;

  bool enough_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : enough_memory)
  {
    for (int64_t step = gru.steps - 1; step >= 0; --step) {
#pragma omp for
      for (int64_t sample = 0; sample < samples; ++sample) {
        const int64_t row = step * samples + sample, own = sample * width;
        const float *gates = gru.gates + row * 4 * width, *state = gru.states + row * width;
        float *of_input = projected_grad + row * 3 * width, *of_state = gate_grads + row * 3 * width;
#pragma omp simd
        for (int64_t j = 0; j < width; ++j) {
          const float reset = gates[j], update = gates[width + j], fresh = gates[3 * width + j];
          const float next = grad[(row + samples) * width + j] + direct[own + j] + through_gates[own + j];
          const float of_fresh = of_input[2 * width + j] = next * (1 - update) * (1 - fresh * fresh);
          of_state[j] = of_input[j] = of_fresh * gates[2 * width + j] * reset * (1 - reset);
          of_state[width + j] = of_input[width + j] = next * (state[j] - fresh) * update * (1 - update);
          of_state[2 * width + j] = of_fresh * reset;
          direct[own + j] = next * update;
        }
      }
      share({samples, width, 3 * width, {gate_grads + step * samples * 3 * width, 3 * width}, {gru.weight, width},
             through_gates, width},
            threads, enough_memory);
#pragma omp barrier
    }
    share({3 * width, width, rows, {gate_grads, 3 * width, true}, {gru.states, width}, weight_grad, width, nullptr, false,
           nullptr, bias_grad},
          threads, enough_memory);
  }
  for (int64_t k = 0; k < samples * width; ++k) first_grad[k] += through_gates[k] + grad[k];
  return enough_memory ? OK : OUT_OF_MEMORY;
}
