// The MMM loss on CUDA: our kernels form the contrasts, and cuBLAS multiplies them.
#include "cuda/runtime.h"
#include "tensors.h"

namespace modegan {
namespace {

// Autocast leaves the `out` form alone.
Tensor multiply(const Tensor& a, const Tensor& b) {
  return aten("mm", "out", a, b, allocate({a.size(0), b.size(1)}, a.scalar_type()))[0];
}

// The contrasts of the fakes, and below them those of the real data.
struct Formed {
  std::vector<cuda::Grouping> groupings;
  Tensor matrix;

  explicit Formed(const MmmSides& args)
      : matrix(
            allocate({args.side(), args.fake.draws.features}, wide_type(args.fake.draws.dtype))) {
    add(args.fake, 0);
    if (args.has_real()) add(args.real, args.fake.side());
  }

  void add(const Contrasts& side, int64_t row) {
    const Draws& draws = side.draws;
    const cuda::Groups regular{nullptr,     nullptr, draws.batch, draws.count,
                               draws.count, 1,       draws.batch};
    groupings.emplace_back(side.labels, draws.count * draws.batch, regular);
    char* rows = (char*)matrix.mutable_data_ptr() + row * draws.features * matrix.element_size();
    run(cuda::FormContrasts{draws, groupings.back().groups, rows});
  }
};

}  // namespace

template <>
void run(const Mmm& args) {
  const Formed formed(args);
  const Tensor gram = multiply(formed.matrix, torch::stable::transpose(formed.matrix, 0, 1));
  const cuda::Groups data = args.has_real() ? formed.groupings[1].groups : cuda::Groups{};
  run(cuda::MmmFromGrams{args, {formed.groupings[0].groups, data}, gram.const_data_ptr()});
}

void backend::mmm_backward(const MmmBackward& args, const Tensor& mixing) {
  const Formed formed(args);
  const Tensor mixed = multiply(mixing, formed.matrix);
  run(cuda::SpreadContrasts{{args.fake.draws, formed.groupings[0].groups, mixed.mutable_data_ptr()},
                            args.grad,
                            args.grad_draws});
}

}  // namespace modegan
