// Host code of the mode-seeking loss.
#include "tensors.h"

namespace modegan {
namespace {

// A checked list of draws, held dense in one layout for as long as a kernel reads them.
class DenseDraws {
 public:
  DenseDraws(const char* name, const Tensors& draws, bool channels_last)
      : channels_last_(channels_last) {
    check(draws.size() >= 2 && draws.size() <= kMostDraws, name, " needs 2 to ", kMostDraws,
          " draws, got ", draws.size());
    const Sizes sizes = sizes_of(draws[0]);
    check(!sizes.empty() && draws[0].numel() > 0, name, " must not be empty, got shape ", sizes);
    view = {
        dtype_of(name, draws[0]), int64_t(draws.size()), sizes[0], draws[0].numel() / sizes[0], {}};
    for (size_t i = 0; i < draws.size(); ++i) {
      dense_.push_back(expect(name, draws[i], sizes, draws[0].scalar_type(), channels_last));
      view.data.at[i] = const_cast<void*>(dense_[i].const_data_ptr());
    }
  }

  // Allocates a gradient for each draw.
  Tensors gradients(Buffers& buffers) const {
    Tensors grads;
    for (size_t i = 0; i < dense_.size(); ++i) {
      grads.push_back(allocate(sizes_of(dense_[i]), dense_[i].scalar_type(), channels_last_));
      buffers.at[i] = grads[i].mutable_data_ptr();
    }
    return grads;
  }

  ScalarType wide() const { return wide_type(view.dtype); }

  Draws view;

 private:
  bool channels_last_;
  Tensors dense_;
};

std::shared_ptr<void> enter(const Tensors& fakes) {
  check(!fakes.empty(), "fakes has no draws");
  return backend::enter(fakes[0]);
}

Sizes loss_sizes(const DrawPairs& args) {
  return args.per_condition ? Sizes{args.fakes.batch} : Sizes{};
}
Sizes distance_sizes(const DrawPairs& args) { return {2, args.pairs(), args.fakes.batch}; }

std::tuple<Tensor, Tensor> mode_seeking(Tensors fakes, Tensors latents, double eps,
                                        bool per_condition, bool channels_last) {
  const auto device = enter(fakes);
  const DenseDraws images("fakes", fakes, channels_last), noise("latents", latents, false);
  const Sizes have{noise.view.count, noise.view.batch}, want{images.view.count, images.view.batch};
  check(have == want, "latents must have the (draws, batch) of fakes, ", want, ", got ", have);
  ModeSeeking args{{images.view, eps, per_condition, nullptr}, noise.view, nullptr};
  const Tensor loss = allocate(loss_sizes(args), images.wide());
  const Tensor distances = allocate(distance_sizes(args), images.wide());
  args.loss = loss.mutable_data_ptr();
  args.distances = distances.mutable_data_ptr();
  run(args);
  return {loss, distances};
}

// `distances` holds all that the kernel needs of the latents. Higher derivatives need them whole.
Tensors mode_seeking_backward(Tensor grad, Tensor distances, Tensors fakes, Tensors, double eps,
                              bool per_condition, bool channels_last) {
  const auto device = enter(fakes);
  const DenseDraws images("fakes", fakes, channels_last);
  ModeSeekingBackward args{{images.view, eps, per_condition, nullptr}, nullptr, {}};
  grad = expect("grad", grad, loss_sizes(args), images.wide());
  distances = expect("distances", distances, distance_sizes(args), images.wide());
  args.grad = grad.const_data_ptr();
  args.distances = distances.data_ptr();
  const Tensors grads = images.gradients(args.grad_fakes);
  run(args);
  return grads;
}

}  // namespace

void implement_losses(StableLibrary& library) {
  library.impl("mode_seeking", TORCH_BOX(&mode_seeking));
  library.impl("mode_seeking_backward", TORCH_BOX(&mode_seeking_backward));
}

}  // namespace modegan
