// A run of linear layers, each with or without a ReLU, in one parallel region for each pass.

// The start of SGD's coefficients.
struct Rate {
  float sign, decay, rate;
};

// Unused addresses are null.
struct Layer {
  const float *weight, *bias;
  int64_t inputs, outputs, relu;
  float *out, *weight_grad, *bias_grad;
  const Rate *weight_rate, *bias_rate;  // with these, the gradients' addresses are the parameters', which take a step
};

INLINE float factor(const Rate* rate) { return rate ? -rate->sign * rate->rate : 1; }

static int64_t threads_for(const Layer* layers, int64_t count, int64_t rows, int64_t threads) {
  int64_t products = 0;
  for (int64_t l = 0; l < count; ++l) products += (rows + 4) * layers[l].inputs * layers[l].outputs;
  return products < PARALLEL_PRODUCTS ? 1 : threads;
}

// Every thread of a region calls this, and returns when no block is left to take.
static void share(const Product& product, int64_t threads, bool& enough_memory) {
  const Blocks blocks(product, threads);
  Room& room = own_room();
#pragma omp for schedule(dynamic) nowait
  for (int64_t index = 0; index < blocks.count(); ++index) enough_memory &= blocks.multiply(index, room);
}

EXPORT int64_t forward(const Layer* layers, int64_t count, const float* x, int64_t rows, int64_t x_stride,
                       int64_t threads) {
  threads = threads_for(layers, count, rows, threads);
  bool enough_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : enough_memory)
  {
    Matrix input = {x, x_stride};
    for (const Layer* layer = layers; layer < layers + count; ++layer) {
      share({rows, layer->outputs, layer->inputs, input, {layer->weight, layer->inputs, true}, layer->out,
             layer->outputs, layer->bias, (bool)layer->relu},
            threads, enough_memory);
#pragma omp barrier
      input = {layer->out, layer->outputs};
    }
  }
  return enough_memory ? OK : OUT_OF_MEMORY;
}

// `x_grad` and each `weight_grad` may be null. A `bias_grad` comes only with its `weight_grad`.
EXPORT int64_t backward(const Layer* layers, int64_t count, const float* x, int64_t rows, int64_t x_stride,
                        const float* grad, int64_t grad_stride, float* x_grad, int64_t threads) {
  threads = threads_for(layers, count, rows, threads);
  // Rows a power of two apart would share their cache sets.
  auto padded = [](int64_t width) { return (width + 15) / 16 * 16 | 16; };
  int64_t widest = 0;
  for (int64_t l = 0; l < count; ++l) widest = max(widest, padded(layers[l].outputs));
  static thread_local Scratch<float> memory;
  // One gradient is written and one read, while slower threads still read the one before.
  float* grads = memory.reserve(3 * rows * widest);
  if (!grads) return OUT_OF_MEMORY;

  bool enough_memory = true;
#pragma omp parallel num_threads(threads) reduction(&& : enough_memory)
  {
    Matrix above = {grad, grad_stride};
    if (const Layer& top = layers[count - 1]; top.relu) {
      float* gated = grads + count % 3 * rows * widest;
      above = {gated, padded(top.outputs)};
#pragma omp for
      for (int64_t i = 0; i < rows; ++i)
        for (int64_t j = 0; j < top.outputs; ++j) {
          const float value = grad[i * grad_stride + j];
          gated[i * above.stride + j] = top.out[i * top.outputs + j] <= 0 ? 0 : value;
        }
    }
    for (int64_t l = count - 1; l >= 0; --l) {
      const Layer& layer = layers[l];
      float* below = l ? grads + l % 3 * rows * widest : x_grad;
      const int64_t below_stride = l ? padded(layer.inputs) : layer.inputs;
      const Matrix input = l ? Matrix{layers[l - 1].out, layer.inputs} : Matrix{x, x_stride};
      const float* gate = l && layers[l - 1].relu ? input.data : nullptr;
      if (below) {
        share({rows, layer.inputs, layer.outputs, above, {layer.weight, layer.inputs}, below, below_stride, nullptr,
               false, gate},
              threads, enough_memory);
        // The weight may change after this.
#pragma omp barrier
      }
      if (layer.weight_grad)
        share({layer.outputs, layer.inputs, rows, {above.data, above.stride, true}, input, layer.weight_grad,
               layer.inputs, nullptr, false, nullptr, layer.bias_grad, layer.weight_rate != nullptr,
               factor(layer.weight_rate), factor(layer.bias_rate)},
              threads, enough_memory);
      above = {below, below_stride};
    }
  }
  return enough_memory ? OK : OUT_OF_MEMORY;
}
