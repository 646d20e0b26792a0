// Schemas and host code of the passes over pixels in the two diversity losses.
#include "tensors.h"

namespace modegan {
namespace {

// Checks a list of draws, and holds them dense in one layout for as long as a kernel reads them.
class DenseDraws {
 public:
  DenseDraws(const char* name, const Tensors& draws, size_t least, bool channels_last)
      : channels_last_(channels_last) {
    check(draws.size() >= least, name, " needs at least ", least, " draws, got ", draws.size());
    sizes_ = sizes_of(draws[0]);
    check(!sizes_.empty() && draws[0].numel() > 0, name, " must not be empty, got shape ", sizes_);
    dtype_ = dtype_of(name, draws[0]);
    for (const Tensor& draw : draws) {
      dense_.push_back(expect(name, draw, sizes_, draws[0].scalar_type(), channels_last));
      data_.push_back(dense_.back().const_data_ptr());
    }
  }

  int64_t count() const { return data_.size(); }
  int64_t batch() const { return sizes_[0]; }
  Sizes distances() const { return {2, count() * (count() - 1) / 2, batch()}; }
  Draws view() const {
    return {dtype_, count(), batch(), dense_[0].numel() / batch(), data_.data()};
  }

  // Allocates a gradient for each draw, and calls fill() with their buffers.
  template <class F>
  Tensors gradients(F fill) const {
    Tensors grads;
    std::vector<void*> data;
    for (const Tensor& draw : dense_) {
      grads.push_back(allocate(sizes_, draw.scalar_type(), channels_last_));
      data.push_back(grads.back().mutable_data_ptr());
    }
    fill(data.data());
    return grads;
  }

 private:
  bool channels_last_;
  Sizes sizes_;
  DType dtype_;
  Tensors dense_;
  std::vector<const void*> data_;
};

std::tuple<Tensor, Tensor> contrast_gram(Tensors draws, std::optional<Tensor> labels,
                                         bool channels_last) {
  const DenseDraws dense("draws", draws, 1, channels_last);
  const Labels groups(labels, dense.count() * dense.batch());
  const Contrasts contrasts{dense.view(), groups.data()};
  const Tensor gram = allocate({contrasts.rows(), contrasts.rows()}, wide_type(draws[0]));
  const Tensor used = allocate({contrasts.rows()}, ScalarType::Bool);
  cpu::run(ContrastGram{contrasts, gram.mutable_data_ptr(), (bool*)used.mutable_data_ptr()});
  return {gram, used};
}

Tensors contrast_gram_backward(Tensor grad, Tensors draws, std::optional<Tensor> labels,
                               bool channels_last) {
  const DenseDraws dense("draws", draws, 1, channels_last);
  const Labels groups(labels, dense.count() * dense.batch());
  const Contrasts contrasts{dense.view(), groups.data()};
  grad = expect("grad", grad, {contrasts.rows(), contrasts.rows()}, wide_type(draws[0]));
  return dense.gradients([&](void* const* out) {
    cpu::run(ContrastGramBackward{contrasts, grad.const_data_ptr(), out});
  });
}

Sizes loss_sizes(const DenseDraws& fakes, bool per_condition) {
  return per_condition ? Sizes{fakes.batch()} : Sizes{};
}

std::tuple<Tensor, Tensor> mode_seeking(Tensors fakes, Tensors latents, double eps,
                                        bool per_condition, bool channels_last) {
  const DenseDraws images("fakes", fakes, 2, channels_last), noise("latents", latents, 2, false);
  const Sizes have{noise.count(), noise.batch()}, want{images.count(), images.batch()};
  check(have == want, "latents must have the (draws, batch) of fakes, ", want, ", got ", have);
  const Tensor loss = allocate(loss_sizes(images, per_condition), wide_type(fakes[0]));
  const Tensor distances = allocate(images.distances(), wide_type(fakes[0]));
  const DrawPairs pairs{images.view(), eps, per_condition, distances.mutable_data_ptr()};
  cpu::run(ModeSeeking{pairs, noise.view(), loss.mutable_data_ptr()});
  return {loss, distances};
}

// `distances` holds all that the kernel needs of the latents. Higher derivatives need them whole.
Tensors mode_seeking_backward(Tensor grad, Tensor distances, Tensors fakes, Tensors, double eps,
                              bool per_condition, bool channels_last) {
  const DenseDraws images("fakes", fakes, 2, channels_last);
  grad = expect("grad", grad, loss_sizes(images, per_condition), wide_type(fakes[0]));
  distances = expect("distances", distances, images.distances(), wide_type(fakes[0]));
  const DrawPairs pairs{images.view(), eps, per_condition, distances.data_ptr()};
  return images.gradients(
      [&](void* const* out) { cpu::run(ModeSeekingBackward{pairs, grad.const_data_ptr(), out}); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(modegan, m) {
  m.def("contrast_gram(Tensor[] draws, Tensor? labels, bool channels_last) -> (Tensor, Tensor)");
  m.def(
      "contrast_gram_backward(Tensor grad, Tensor[] draws, Tensor? labels, bool channels_last) -> "
      "Tensor[]");
  m.def(
      "mode_seeking(Tensor[] fakes, Tensor[] latents, float eps, bool per_condition, bool "
      "channels_last) -> (Tensor, Tensor)");
  m.def(
      "mode_seeking_backward(Tensor grad, Tensor distances, Tensor[] fakes, Tensor[] latents, "
      "float "
      "eps, bool per_condition, bool channels_last) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(modegan, CPU, m) {
  m.impl("contrast_gram", TORCH_BOX(&contrast_gram));
  m.impl("contrast_gram_backward", TORCH_BOX(&contrast_gram_backward));
  m.impl("mode_seeking", TORCH_BOX(&mode_seeking));
  m.impl("mode_seeking_backward", TORCH_BOX(&mode_seeking_backward));
}

}  // namespace modegan
