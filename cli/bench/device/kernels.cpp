// The benchmark's own kernels. This file is compiled for every target.
#include "backend/program.hpp"
#include "bench/device/channels.hpp"
#include "bench/device/floor.hpp"
#include "bench/device/pattern.hpp"
#include "bench/device/quantize_arguments.hpp"
#include "warpwire/device/comm.hpp"
#include "warpwire/device/quantize.hpp"

using namespace warpwire;
using namespace warpwire::bench;

namespace {

WW_DEVICE std::uint16_t rounded_to_bf16(float value) {
  const std::uint32_t bits = target::bits_of(value);
  const std::uint32_t rest = bits & 0xffff;
  const bool up = rest > 0x8000 || (rest == 0x8000 && (bits & 0x10000) != 0);
  return static_cast<std::uint16_t>((bits >> 16) + (up ? 1 : 0));
}

WW_DEVICE std::uint16_t expected_bf16(const std::uint32_t* keys, int key_count, std::uint32_t index, bool weighted) {
  float of_earlier_nodes = 0;
  float sum = 0;
  for (int i = 0; i < key_count && keys[i] != 0; ++i) {
    if (starts_node(keys[i])) of_earlier_nodes += target::widen(Bfloat16{rounded_to_bf16(sum)}), sum = 0;
    sum += (weighted ? pattern_factor(keys[i]) : 1) * target::widen(Bfloat16{pattern_bf16(keys[i] | 1, index)});
  }
  return rounded_to_bf16(of_earlier_nodes + target::widen(Bfloat16{rounded_to_bf16(sum)}));
}

/// As a bf16, which holds it exactly.
WW_DEVICE std::uint16_t scaled_code(std::uint32_t key, std::uint32_t index) {
  const std::uint32_t code = pattern_code(key, index, target::kFp8.is_fnuz);
  return static_cast<std::uint16_t>(
      (code & 0x80) << 8 | (((code & 0x7f) << 4) + ((pattern_exponent(key, index / 128) - target::kFp8.bias) << 7)));
}

/// Calls `visit(element, expected)` for every element of every row.
template <class Visit>
WW_DEVICE void for_each_element(const PatternArguments rows, Visit visit) {
  const Warp warp;
  const Block block;
  for (int row = warp.index() * block.count() + block.index(); row < rows.count; row += warp.count() * block.count()) {
    auto* bytes = reinterpret_cast<std::uint8_t*>(rows.rows + row * rows.stride);
    const std::uint32_t* keys = rows.keys + static_cast<std::ptrdiff_t>(row) * rows.keys_per_row;
    if (rows.pattern == Pattern::poison) {
      for (std::uint32_t i = warp.rank(); i < rows.row_bytes; i += kWarpSize) visit(bytes[i], std::uint8_t{0xff});
    } else if (rows.pattern == Pattern::bf16 || rows.pattern == Pattern::weighted_bf16) {
      for (std::uint32_t i = warp.rank(); i < rows.row_bytes / 2; i += kWarpSize) {
        visit(reinterpret_cast<std::uint16_t*>(bytes)[i],
              expected_bf16(keys, rows.keys_per_row, i, rows.pattern != Pattern::bf16));
      }
    } else if (rows.pattern == Pattern::codes) {
      for (std::uint32_t i = warp.rank(); i < rows.row_bytes; i += kWarpSize)
        visit(bytes[i], pattern_code(keys[0], i, target::kFp8.is_fnuz));
    } else if (rows.pattern == Pattern::scales) {
      for (std::uint32_t i = warp.rank(); i < rows.row_bytes / 4; i += kWarpSize) {
        visit(reinterpret_cast<std::uint32_t*>(bytes)[i], pattern_exponent(keys[0], i) << 23);
      }
    } else if (rows.pattern == Pattern::scaled_codes) {
      for (std::uint32_t i = warp.rank(); i < rows.row_bytes / 2; i += kWarpSize) {
        visit(reinterpret_cast<std::uint16_t*>(bytes)[i], scaled_code(keys[0], i));
      }
    } else {
      const std::uint32_t key = rows.pattern == Pattern::bytes ? keys[0] : ~keys[0];
      for (std::uint32_t i = warp.rank(); i < rows.row_bytes; i += kWarpSize) visit(bytes[i], pattern_byte(key, i));
    }
  }
}

}  // namespace

WW_PROGRAM_KERNEL void fill_rows(PatternArguments rows) {
  for_each_element(rows, [](auto& element, auto expected) { element = expected; });
}

WW_PROGRAM_KERNEL void check_rows(PatternArguments rows) {
  std::uint64_t wrong = 0;
  for_each_element(rows, [&](const auto& element, auto expected) { wrong += element != expected ? 1 : 0; });
  if (wrong != 0) target::add_release<Scope::device>(rows.wrong, wrong);
}

// What an engine would run before a dispatch that does not quantise.
WW_PROGRAM_KERNEL void quantize_rows(QuantizeArguments rows) {
  const Warp warp;
  const Block block;
  await_previous_kernel();
  WW_NO_UNROLL
  for (std::uint32_t item = warp.index() * block.count() + block.index(); item < rows.count * rows.pieces;
       item += warp.count() * block.count()) {
    const std::size_t row = item / rows.pieces;
    const std::uint32_t first = item % rows.pieces * rows.piece_values;
    const std::uint32_t rest = rows.hidden - first;
    std::byte* codes = rows.codes + row * rows.hidden;
    quantize_row<Bfloat16>(Quantize::fp8_block128, rows.x + row * rows.hidden * 2,
                           {rows.hidden, first, rest < rows.piece_values ? rest : rows.piece_values}, &codes, 1,
                           [&](int) { return rows.scales + row * rows.scale_bytes; });
  }
}

WW_PROGRAM_KERNEL void gate(detail::CommHandle comm) { DeviceComm(comm).barrier(Block{}); }

WW_PROGRAM_KERNEL void stamp(std::uint64_t* time_ns) {
  if (Block{}.rank() == 0) *time_ns = now_ns();
}

// A kernel for each loop, or one would pay for the registers that another spills.
#define WW_ROUNDS(loop)                                                                                             \
  WW_PROGRAM_KERNEL void loop##_by_thread(WW_IN_PLACE ChannelArguments arguments) {                                 \
    if (Block{}.rank() == 0) Rounds<Thread>(arguments).loop();                                                      \
  }                                                                                                                 \
  WW_PROGRAM_KERNEL void loop##_by_warp(WW_IN_PLACE ChannelArguments arguments) { Rounds<Warp>(arguments).loop(); } \
  WW_PROGRAM_KERNEL void loop##_by_block(WW_IN_PLACE ChannelArguments arguments) { Rounds<Block>(arguments).loop(); }
#define WW_ROUNDS_ENTRIES(loop) WW_ENTRY(loop##_by_thread), WW_ENTRY(loop##_by_warp), WW_ENTRY(loop##_by_block)

WW_ROUNDS(barriers)
WW_ROUNDS(batches)
WW_ROUNDS(volleys)

WW_PROGRAM_KERNEL void put_all(NetworkFloorArguments floor) {
  const DeviceComm comm(floor.comm);
  const DeviceWindow window(floor.window);
  for_each(Block{}, floor.count, [&](int i) {
    const auto [peer, to, bytes] = floor.puts[i];
    comm.channel(peer, Path::network).put(Thread{}, window.slice(to, bytes), window.slice(0, bytes));
  });
  for_each(Block{}, floor.count, [&](int i) { comm.channel(floor.puts[i].peer, Path::network).flush(Thread{}); });
}

WW_PROGRAM_KERNEL void copy_vector(FloorArguments floor) { floor_by_mover<RowPath::vector, false>(floor); }
WW_PROGRAM_KERNEL void sum_vector(FloorArguments floor) { floor_by_mover<RowPath::vector, true>(floor); }

#if defined(WW_HAS_BULK_ROWS)
WW_PROGRAM_KERNEL void copy_bulk(FloorArguments floor) { floor_by_mover<RowPath::bulk, false>(floor); }
WW_PROGRAM_KERNEL void sum_bulk(FloorArguments floor) { floor_by_mover<RowPath::bulk, true>(floor); }
#endif

#if !defined(WW_HOST_TARGET)
WW_PROGRAM_KERNEL void spread_1(FloorArguments floor) { floor_spread<1, Reuse::likely>(floor); }
WW_PROGRAM_KERNEL void spread_3(FloorArguments floor) { floor_spread<3, Reuse::likely>(floor); }
WW_PROGRAM_KERNEL void spread_3_once(FloorArguments floor) { floor_spread<3, Reuse::unlikely>(floor); }
WW_PROGRAM_KERNEL void spread_5(FloorArguments floor) { floor_spread<5, Reuse::likely>(floor); }
WW_PROGRAM_KERNEL_OF(8) void spread_15(FloorArguments floor) { floor_spread<15, Reuse::likely>(floor); }
WW_PROGRAM_KERNEL void gather(FloorArguments floor) { floor_gather<Reuse::likely>(floor); }
WW_PROGRAM_KERNEL void gather_one(FloorArguments floor) { floor_gather<Reuse::likely, true>(floor); }
WW_PROGRAM_KERNEL void gather_once(FloorArguments floor) { floor_gather<Reuse::unlikely>(floor); }
#endif

WW_PROGRAM(WW_ENTRY(fill_rows), WW_ENTRY(check_rows), WW_ENTRY(quantize_rows), WW_ENTRY(gate), WW_ENTRY(stamp),
           WW_ENTRY(put_all), WW_ENTRY(copy_vector), WW_ENTRY(sum_vector), WW_ENTRY(copy_bulk), WW_ENTRY(sum_bulk),
           WW_ROUNDS_ENTRIES(barriers), WW_ROUNDS_ENTRIES(batches), WW_ROUNDS_ENTRIES(volleys))
