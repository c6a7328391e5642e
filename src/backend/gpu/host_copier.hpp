#pragma once

#include "backend/gpu/gpu.hpp"

namespace warpwire::detail::WW_VENDOR {

std::unique_ptr<HostCopier> open_host_copier(Gpu& gpu);

}  // namespace warpwire::detail::WW_VENDOR
