// Compiled into a package, after the templates for dense layers. Gives their kernels tensor handles.

template <class Element = float>
static Element* data(AtenTensorHandle tensor) {
  void* pointer = nullptr;
  if (tensor) aoti_torch_get_data_ptr(tensor, &pointer);
  return static_cast<Element*>(pointer);
}

static const int64_t* sizes(AtenTensorHandle tensor) {
  int64_t* found;
  aoti_torch_get_sizes(tensor, &found);
  return found;
}

// `compute(rows)` fills a contiguous matrix, which is `out` itself if that is one.
template <class Compute>
static void fill(AtenTensorHandle out, Compute compute) {
  int64_t* strides;
  aoti_torch_get_strides(out, &strides);
  const int64_t rows = sizes(out)[0], columns = sizes(out)[1];
  const bool adjacent = strides[1] == 1 || columns == 1, contiguous = adjacent && (strides[0] == columns || rows == 1);
  static thread_local Scratch<float> spare;
  float *target = data(out), *result = contiguous ? target : spare.reserve(rows * columns);
  const int64_t status = result || !rows ? compute(result) : OUT_OF_MEMORY;
  if (status) throw std::runtime_error(status == BAD_BATCH ? "a pair's index is out of bounds" : "out of memory");
  for (int64_t i = 0; i < rows && !contiguous; ++i)
    if (adjacent) memcpy(target + i * strides[0], result + i * columns, columns * sizeof(float));
    else for (int64_t j = 0; j < columns; ++j) target[i * strides[0] + j * strides[1]] = result[i * columns + j];
}

template <bool RELU>
static void linear(AtenTensorHandle out, AtenTensorHandle x, AtenTensorHandle weight, AtenTensorHandle bias) {
  fill(out, [=](float* result) {
    const Layer layer = {data(weight), data(bias), sizes(weight)[1], sizes(weight)[0], RELU, result};
    return forward(&layer, 1, data(x), sizes(x)[0], layer.inputs, omp_get_max_threads());
  });
}

static void pairs(AtenTensorHandle out, AtenTensorHandle vectors, AtenTensorHandle first, AtenTensorHandle second) {
  fill(out, [=](float* result) {
    const int64_t* size = sizes(vectors);
    const Pairs all = {data(vectors), size[0], size[1], size[2], data<int64_t>(first), data<int64_t>(second), sizes(first)[0]};
    return pair_products(&all, result, omp_get_max_threads());
  });
}
