// Schemas and host code of the two diversity losses.
#include <cmath>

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

// Draws and the labels that group them.
struct Grouped {
  DenseDraws draws;
  Labels labels;
  Contrasts contrasts;

  Grouped(const char* name, const Tensors& list, const std::optional<Tensor>& groups,
          bool channels_last)
      : draws(name, list, 1, channels_last),
        labels(groups, draws.count() * draws.batch()),
        contrasts{draws.view(), labels.data()} {
    check(contrasts.side() <= contrasts.draws.features, name,
          " has more contrasts than features: ", contrasts.side());
  }
};

// The eigenvalues of a Gram matrix of contrasts, and on request its eigenvectors, from LAPACK.
struct Eigen {
  Tensor values, vectors;
  Spectrum spectrum;

  Eigen(const Contrasts& contrasts, ScalarType type, bool with_vectors) {
    using torch::stable::detail::from, torch::stable::detail::to;
    const int64_t side = contrasts.side();
    Tensor gram = allocate({side, side}, type);
    cpu::run(ContrastGram{contrasts, gram.mutable_data_ptr(), &spectrum.rank});
    const int64_t rank = spectrum.rank;
    check(rank > 0, "no condition has two samples");
    spectrum.dtype = dtype_of("gram", gram);

    // LAPACK raises on NaN, so NaN goes round it. A Gram matrix is finite if its trace is.
    double trace = 0;
    with_wide_type(spectrum.dtype, [&]<class A>(A) {
      for (int64_t i = 0; i < rank; ++i) trace += ((const A*)gram.const_data_ptr())[i * side + i];
    });
    if (!std::isfinite(trace)) torch::stable::zero_(gram);
    for (int d = 0; d < 2 && rank < side; ++d) gram = torch::stable::narrow(gram, d, 0, rank);
    StableIValue stack[] = {from(gram), from(std::string("L"))};
    TORCH_ERROR_CODE_CHECK(
        torch_call_dispatcher(with_vectors ? "aten::linalg_eigh" : "aten::linalg_eigvalsh", "",
                              stack, TORCH_ABI_VERSION));
    values = to<Tensor>(stack[0]);
    if (with_vectors)
      vectors = expect("vectors", torch::stable::transpose(to<Tensor>(stack[1]), 0, 1),
                       {rank, rank}, type);
    if (!std::isfinite(trace)) torch::stable::fill_(values, NAN);
    spectrum.values = values.const_data_ptr();
  }
};

std::tuple<Tensor, Tensor> mmm(Tensors fakes, std::optional<Tensor> labels, Tensors reals,
                               std::optional<Tensor> real_labels, double eps, bool channels_last,
                               bool real_channels_last) {
  std::optional<Eigen> data;
  if (!reals.empty())
    data.emplace(Grouped("reals", reals, real_labels, real_channels_last).contrasts,
                 wide_type(reals[0]), false);
  const Grouped fake("fakes", fakes, labels, channels_last);
  const ScalarType type = wide_type(fakes[0]);
  const Eigen own(fake.contrasts, type, true);
  const int64_t side = fake.contrasts.side();
  const Tensor loss = allocate({}, type), grad_gram = allocate({side, side}, type);
  cpu::run(MmmLoss{own.spectrum, data ? data->spectrum : Spectrum{}, own.vectors.const_data_ptr(),
                   eps, side, loss.mutable_data_ptr(), grad_gram.mutable_data_ptr()});
  return {loss, grad_gram};
}

// `grad_gram` holds all that the kernel needs of the real data. Higher derivatives need it whole.
Tensors mmm_backward(Tensor grad, Tensor grad_gram, Tensors fakes, std::optional<Tensor> labels,
                     Tensors, std::optional<Tensor>, double, bool channels_last, bool) {
  const Grouped fake("fakes", fakes, labels, channels_last);
  const int64_t side = fake.contrasts.side();
  grad = expect("grad", grad, {}, wide_type(fakes[0]));
  grad_gram = expect("grad_gram", grad_gram, {side, side}, wide_type(fakes[0]));
  return fake.draws.gradients([&](void* const* out) {
    cpu::run(MmmBackward{fake.contrasts, grad.const_data_ptr(), grad_gram.const_data_ptr(), out});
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
  const auto define = [&](std::string name, std::string extra, std::string arguments) {
    m.def((name + "(" + arguments + ") -> (Tensor, Tensor)").c_str());
    m.def((name + "_backward(Tensor grad, Tensor " + extra + ", " + arguments + ") -> Tensor[]")
              .c_str());
  };
  define("mmm", "grad_gram",
         "Tensor[] fakes, Tensor? labels, Tensor[] reals, Tensor? real_labels, float eps, bool "
         "channels_last, bool real_channels_last");
  define("mode_seeking", "distances",
         "Tensor[] fakes, Tensor[] latents, float eps, bool per_condition, bool channels_last");
}

STABLE_TORCH_LIBRARY_IMPL(modegan, CPU, m) {
  m.impl("mmm", TORCH_BOX(&mmm));
  m.impl("mmm_backward", TORCH_BOX(&mmm_backward));
  m.impl("mode_seeking", TORCH_BOX(&mode_seeking));
  m.impl("mode_seeking_backward", TORCH_BOX(&mode_seeking_backward));
}

}  // namespace modegan
