#pragma once

#include "backend/cuda/gpu.hpp"

namespace warpwire::detail::cuda {

std::unique_ptr<CopyEngine> open_copy_engine(Gpu& gpu, const std::string& destination);

}  // namespace warpwire::detail::cuda
