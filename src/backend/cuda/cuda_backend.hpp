#pragma once

#include "backend/backend.hpp"

namespace warpwire::detail {

/// Throws Unsupported if there is no driver or no usable GPU.
std::unique_ptr<Backend> make_cuda_backend(const BackendChoice& choice);

}  // namespace warpwire::detail
