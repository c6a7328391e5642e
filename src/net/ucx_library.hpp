// UCX, loaded at run time so that one build also runs where there is none.
#pragma once

#include <string>

#include "net/ucx_abi.hpp"

namespace warpwire::detail::ucx {

struct Library {
#define WW_DECLARE(Result, function, ...) Result (*function)(__VA_ARGS__);
  WW_UCX_FUNCTIONS(WW_DECLARE)
#undef WW_DECLARE
  std::string file;
};

/// Throws Unsupported, which says how to get it, if there is none that is new enough.
const Library& library();
bool is_installed();

/// Throws unless `status` is ok.
void check(Status status, const char* call);

#define WW_UCX(function, ...) \
  ::warpwire::detail::ucx::check(::warpwire::detail::ucx::library().function(__VA_ARGS__), #function)

}  // namespace warpwire::detail::ucx
