#pragma once

#include "backend/gpu/gpu.hpp"

namespace warpwire::detail::WW_VENDOR {

std::unique_ptr<CopyEngine> open_copy_engine(Gpu& gpu, const std::string& destination);

}  // namespace warpwire::detail::WW_VENDOR
