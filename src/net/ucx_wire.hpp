#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "net/ucx_library.hpp"

namespace warpwire::detail::ucx {

/// One of UCX's endpoints, with the first error of any of its requests. Its end gives up all that is under way.
class Wire {
 public:
  Wire(Handle worker, std::string_view address);
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  ~Wire();

  Handle handle() const { return handle_; }

  /// For a request whose result then goes to `track`.
  RequestParameters tracked(std::uint32_t other_fields) const;
  void track(Request request);
  void note(Status status) { outcome_->note(status); }

  bool is_sending() const { return outcome_->requests != 0; }
  bool works() const { return outcome_->first_error == Status::ok; }
  std::optional<std::string> trouble() const;

 private:
  /// What UCX's callbacks write to.
  struct Outcome {
    void note(Status status) {
      if (first_error == Status::ok) first_error = status;
    }

    Status first_error = Status::ok;
    std::size_t requests = 0;  ///< Under way.
  };

  const Library& ucx_ = library();
  Handle worker_;
  std::unique_ptr<Outcome> outcome_ = std::make_unique<Outcome>();
  Handle handle_ = nullptr;
};

}  // namespace warpwire::detail::ucx
