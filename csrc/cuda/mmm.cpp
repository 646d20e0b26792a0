// The MMM loss on CUDA: our kernels form the contrasts, and cuBLAS multiplies them.
#include "cuda/runtime.h"
#include "tensors.h"

namespace modegan {
namespace {

// Autocast leaves the `out` form alone.
Tensor multiply(const Tensor& a, const Tensor& b) {
  return aten("mm", "out", a, b, allocate({a.size(0), b.size(1)}, a.scalar_type()))[0];
}

struct Formed {
  cuda::Grouping grouping;
  Tensor matrix;

  explicit Formed(const Contrasts& args)
      : grouping(args.labels, args.draws.count * args.draws.batch,
                 {nullptr, nullptr, args.draws.batch, args.draws.count, args.draws.count, 1,
                  args.draws.batch}),
        matrix(allocate({args.side(), args.draws.features}, wide_type(args.draws.dtype))) {
    run(cuda::FormContrasts{args.draws, grouping.groups, matrix.mutable_data_ptr()});
  }
};

}  // namespace

template <>
void run(const Mmm& args) {
  cuda::MmmFromGrams loss{args, {}, {}};
  std::vector<cuda::Grouping> groupings;
  Tensors grams;
  for (int i = 0; i < (args.real.draws.count > 0 ? 2 : 1); ++i) {
    const Formed formed(i == 0 ? args.fake : args.real);
    const Tensor gram = multiply(formed.matrix, torch::stable::transpose(formed.matrix, 0, 1));
    grams.push_back(torch::stable::to(gram, wide_type(args.fake.draws.dtype)));
    groupings.push_back(formed.grouping);
    loss.grams[i] = grams[i].const_data_ptr();
    loss.groups[i] = groupings[i].groups;
  }
  run(loss);
}

void backend::mmm_backward(const MmmBackward& args, const Tensor& grad_gram) {
  const Formed formed(args);
  const Tensor mixed = multiply(grad_gram, formed.matrix);
  run(cuda::SpreadContrasts{
      {args.draws, formed.grouping.groups, mixed.mutable_data_ptr()}, args.grad, args.grad_draws});
}

}  // namespace modegan
