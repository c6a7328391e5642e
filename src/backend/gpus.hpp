// The GPU backends, of which a build may lack either. Each call throws Unsupported if there is no driver or no GPU.
#pragma once

#include "backend/backend.hpp"

namespace warpwire::detail {

namespace cuda {
std::unique_ptr<Backend> open_backend(const BackendChoice& choice);
RuntimeInfo describe_runtime();
}  // namespace cuda

namespace hip {
std::unique_ptr<Backend> open_backend(const BackendChoice& choice);
RuntimeInfo describe_runtime();
}  // namespace hip

}  // namespace warpwire::detail
