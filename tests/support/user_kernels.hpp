// Sources for `Kernel`, which tests run on their target and compile for the others.
#pragma once

namespace warpwire::test {

/// Each rank sends `x` to the next, and `out` gets what came, times `factor`, and after it that row's fp8 codes.
inline constexpr const char* kRingSource = R"(
#include <cstdint>

namespace mine {
template <class T, int kSlot>
WW_KERNEL void pass_on(ww::DeviceComm comm, ww::DeviceWindow window, ww::Path path, std::uint64_t round, const T* x,
                       T* out, short count, float factor) {
  const ww::Block block;
  const std::size_t bytes = count * sizeof(T);
  ww::for_each(block, count, [&](int i) { window.local<T>()[i] = x[i]; });
  const auto channel = comm.channel((comm.rank() + 1) % comm.size(), path);
  if (!channel.put(block, window.slice(bytes, bytes), window.slice(0, bytes), ww::Signal{kSlot})) return;
  if (!comm.wait_signal(block, (comm.rank() + comm.size() - 1) % comm.size(), ww::Signal{kSlot}, round)) return;
  ww::for_each(block, count, [&](int i) { ww::store_streaming<T>(out + i, factor * window.local<T>(bytes)[i]); });
  if (!channel.flush(block) || !comm.barrier(block) || ww::Warp{}.index() != 0) return;
  auto* codes = reinterpret_cast<std::byte*>(out + count);
  const auto values = static_cast<std::uint32_t>(count);
  ww::quantize_row<T>(ww::Quantize::fp8_cast, reinterpret_cast<std::byte*>(out), {values, 0, values}, &codes, 1,
                      [](int) -> std::byte* { return nullptr; });
}
}  // namespace mine
)";
inline constexpr const char* kRingName = "mine::pass_on<float, 3>";

}  // namespace warpwire::test
