#include "base/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "base/system.hpp"

namespace warpwire::detail {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<int> descriptors;
};

void replace_in_child() {
  auto& registry = immortal<Registry>();
  // The numbers stay taken, since the child's copies of their owners may still close them.
  const Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  for (const int descriptor : registry.descriptors) dup3(nothing.get(), descriptor, O_CLOEXEC);
  registry.mutex.unlock();
}

}  // namespace

KeptFromChildren::KeptFromChildren(std::vector<int> descriptors) : descriptors_(std::move(descriptors)) {
  auto& registry = immortal<Registry>();
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { immortal<Registry>().mutex.lock(); }, [] { immortal<Registry>().mutex.unlock(); }, replace_in_child);
  const std::lock_guard lock(registry.mutex);
  registry.descriptors.insert(descriptors_.begin(), descriptors_.end());
}

KeptFromChildren::~KeptFromChildren() {
  auto& registry = immortal<Registry>();
  const std::lock_guard lock(registry.mutex);
  for (const int descriptor : descriptors_) registry.descriptors.erase(descriptor);
}

}  // namespace warpwire::detail
