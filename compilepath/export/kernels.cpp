// Compiled into a package. Calls the CPU kernels of training with tensor handles.
#include <omp.h>

#include <algorithm>
#include <initializer_list>
#include <new>
#include <vector>

namespace compilepath {

typedef AtenTensorHandle Handle;
typedef std::initializer_list<int64_t> Numbers;

template <class Element = float>
Element* data(Handle tensor) {
  void* pointer = nullptr;
  if (tensor) aoti_torch_get_data_ptr(tensor, &pointer);
  return static_cast<Element*>(pointer);
}

inline const int64_t* sizes(Handle tensor) {
  int64_t* found;
  aoti_torch_get_sizes(tensor, &found);
  return found;
}

// A matrix whose rows are each contiguous. A flat tensor has one column.
struct Rows {
  float* data;
  int64_t count, columns, stride, flat;
};

// `compute(rows)` fills `out`: in place, unless its columns are apart, or its rows are and `needs_contiguous`.
template <class Compute>
void fill(Handle out, bool needs_contiguous, Compute compute) {
  int64_t *strides, dims;
  aoti_torch_get_strides(out, &strides);
  aoti_torch_get_dim(out, &dims);
  const int64_t count = sizes(out)[0], columns = dims == 1 ? 1 : sizes(out)[1], step = columns == 1 ? 1 : strides[1];
  float* target = data(out);
  if (step == 1 && (strides[0] == columns || count == 1 || !(needs_contiguous || dims == 1)))
    return compute(Rows{target, count, columns, strides[0], dims == 1});
  static thread_local std::vector<float> spare;
  if ((int64_t)spare.size() < count * columns) spare.resize(count * columns);
  compute(Rows{spare.data(), count, columns, columns, dims == 1});
  for (int64_t i = 0; i < count; ++i)
    if (step == 1) std::copy_n(spare.data() + i * columns, columns, target + i * strides[0]);
    else for (int64_t j = 0; j < columns; ++j) target[i * strides[0] + j * step] = spare[i * columns + j];
}

template <class Layer, class... Rest>
void linear(int64_t (*forward)(const Layer*, Rest...), Handle out, Handle x, Handle weight, Handle bias, bool relu) {
  fill(out, true, [=](Rows rows) {
    const Layer layer = {data(weight), data(bias), sizes(weight)[1], rows.columns, relu, rows.data};
    if (forward(&layer, 1, data(x), rows.count, layer.inputs, omp_get_max_threads())) throw std::bad_alloc();
  });
}

// `limits` has the rows of each key's table, or -1.
inline void any_outside(Handle out, Handle ids, Handle first_ids, Numbers limits) {
  const int64_t *all = data<int64_t>(ids), *bounds = data<int64_t>(first_ids);
  uint64_t signs = 0;  // an id is outside when it or its distance to the last row is negative
  for (const int64_t limit : limits) {
    const int64_t begin = bounds[0], end = limit < 0 ? begin : bounds[1];
#pragma omp simd reduction(| : signs)
    for (int64_t k = begin; k < end; ++k) signs |= (uint64_t)all[k] | ((uint64_t)limit - 1 - (uint64_t)all[k]);
    ++bounds;
  }
  *data<bool>(out) = signs >> 63;
}

struct Bags {
  Handle ids, offsets, extents, weights, inverse;
};

// The kernels trust their batch, so after a failed check they do not run.
template <class Compute>
void pool(Handle out, Handle failed, Compute compute) {
  fill(out, false, [=](Rows rows) {
    if (!*data<bool>(failed)) return compute(rows);
    for (int64_t i = 0; i < rows.count; ++i) std::fill_n(rows.data + i * rows.stride, rows.columns, 0.0f);
  });
}

// `described` has, for each feature: its extent, its table's first byte, its column, and whether it is a mean.
template <class Call, class Feature, class... Rest>
void pool_group(int64_t (*kernel)(const Call*, const Feature*, Rest...), const Bags& bags, Rows rows, Handle table,
                Numbers described) {
  std::vector<Feature> features;
  features.reserve(described.size() / 4);
  const char* first = data<char>(table);
  for (const int64_t* each = described.begin(); each < described.end(); each += 4)
    features.push_back({each[0], (decltype(Feature::table))(first + each[1]), each[2], each[3], 0});
  const Call call = {data<int64_t>(bags.ids), data<int64_t>(bags.offsets), (decltype(Call::extents))data(bags.extents),
                     data(bags.weights), data<int64_t>(bags.inverse), rows.data, rows.stride, rows.count, rows.flat};
  if (kernel(&call, features.data(), features.size(), omp_get_max_threads())) throw std::bad_alloc();
}

}  // namespace compilepath
