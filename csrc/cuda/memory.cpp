// Workspaces are tensors, so they come from PyTorch's cache and belong to a captured graph.
#include "cuda/runtime.h"
#include "tensors.h"

std::shared_ptr<void> modegan::cuda::allocate_bytes(size_t bytes) {
  const auto owner = std::make_shared<Tensor>(allocate({int64_t(bytes)}, ScalarType::Byte));
  return {owner, owner->data_ptr()};
}
