#include "moe/schedule.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/arithmetic.hpp"
#include "moe_program.hpp"
#include "relay_program.hpp"

namespace warpwire::detail::moe {
namespace {

// Shared memory for each warp's bulk copies, and a bound on all that a bulk kernel needs.
constexpr std::uint32_t kDispatchStagingBytes = 4096;
constexpr std::uint32_t kCombineStagingBytes = 6144;
// Where most SMs take part and it only sums, a few warps with long copies make the best use of the memory.
constexpr int kSummingWarps = 8;
constexpr std::uint32_t kSummingPieceBytes = 2048;
constexpr std::uint32_t kSummingStagingBytes = 8 * kSummingPieceBytes;
constexpr std::size_t kMostSharedBytes = 32 * kCombineStagingBytes + (16 << 10);

constexpr std::size_t kFewestWarps = 8;
// The two halves that move no rows run at once. Together they take what one brief kernel does.
constexpr int kAwaitingWarps = 12;
constexpr int kPostingWarps = 4;
constexpr std::size_t kBriefBytes = 256 << 10;  // For each block.
// On a GPU the first few blocks pay sooner, as they also share out the experts.
constexpr std::size_t kFewBlocks = 4;
constexpr std::size_t kFewBytes = 2 << 10;
constexpr std::size_t kLoneBlockBytes = 64 << 10;
// Up to so much traffic for each, blocks that announce their own rows end a dispatch sooner than more blocks would.
constexpr std::size_t kSpeakerBytes = 96 << 10;
constexpr std::size_t kBytesPerWarp = 8 << 10;

struct Thresholds {
  std::size_t bytes_per_block;  ///< Less traffic than this does not pay for another block.
  std::size_t bulk_bytes;       ///< From so much traffic for each block, the bulk path is the faster.
  std::uint32_t max_piece_size;
  std::uint32_t local_piece_bytes;  ///< What a warp moves in one go, on the vector path.
};

// A CPU thread takes tens of microseconds to wake, and streaming stores pay once the rows outgrow its cache.
constexpr Thresholds kCpu{
    .bytes_per_block = 1 << 20, .bulk_bytes = 2 << 20, .max_piece_size = 1U << 30, .local_piece_bytes = 1U << 30};
constexpr Thresholds kGpu{
    .bytes_per_block = 16 << 10, .bulk_bytes = 2 << 20, .max_piece_size = 4096, .local_piece_bytes = 2560};

}  // namespace

Scheduler::Scheduler(Backend& backend, const Shape& shape, Dtype combine_dtype, Blocks blocks)
    : backend_(&backend),
      shape_(shape),
      max_blocks_(blocks.most),
      fills_device_(4 * blocks.most >= 3 * blocks.share),
      device_is_shared_(blocks.device_is_shared),
      warps_(std::min(backend.device().max_warps, backend.device().roomy_threads / backend.device().warp_size)),
      warp_size_(backend.device().warp_size) {
  const std::string path = setting("WARPWIRE_ROW_PATH").value_or("auto");
  if (path != "auto" && path != "vector" && path != "bulk") {
    throw InvalidArgument(fmt::format(R"(WARPWIRE_ROW_PATH="{}" is none of "auto", "vector" and "bulk".)", path));
  }
  const bool staging_fits = on_cpu() || backend.device().max_dynamic_shared >= kMostSharedBytes;
  const Program& program = shape.spans_nodes() ? relay_program() : moe_program();
  const auto require = [&](const std::string& name) {
    return load_required(backend, program, ((shape.spans_nodes() ? "relay_" : "") + name).c_str());
  };
  const auto load = [&](const std::string& name, Quantize format) {
    Kernels kernels{require(name + (format != Quantize::none ? "_quantized" : "_vector")), {}};
    // Between nodes the network sets the pace, and there are no bulk kernels.
    if (format != Quantize::none || shape.spans_nodes()) return kernels;
    if (path != "vector" && staging_fits) kernels.bulk = backend.load(program, (name + "_bulk").c_str());
    if (kernels.bulk) backend.allow_dynamic_shared(*kernels.bulk);
    if (path == "bulk" && !kernels.bulk) {
      throw Unsupported(fmt::format("WARPWIRE_ROW_PATH=bulk, but this build has no bulk kernels for {}. Unset it.",
                                    backend.device().name));
    }
    return kernels;
  };
  const std::string bins = shape.by_expert() ? "experts" : "tokens";
  dispatch_ = load(shape.spans_nodes() ? "pack" : "dispatch_" + bins, shape.quantize);
  combine_ = load(fmt::format("combine_{}", dtype_name(combine_dtype)), shape.combine_quantize);
  combine_weights_ = require("combine_weights");
  save_routing_ = load_required(backend, moe_program(), "save_routing");
  if (shape.spans_nodes())
    relay_ = {require("turn"), require("census"), require("survey_" + bins), require("forward_" + bins)};
  force_bulk_ = path == "bulk";
}

template <class Arguments>
void Scheduler::run(const Launch& launch, const Arguments& arguments, Stream stream) const {
  backend_->launch_with(launch.kernel, launch.shape, arguments, stream);
}

void Scheduler::queue(DispatchArguments& arguments, Stream stream) const {
  const Launch sending = schedule(arguments);
  if (!shape_.spans_nodes()) return run(sending, arguments, stream);
  if (arguments.halves.send) {
    take_turn(arguments.site, true, stream);
    // A warp reads all ids for each bin and node.
    const auto scans =
        static_cast<std::size_t>(shape_.spread.nodes) + (shape_.by_expert() ? shape_.experts : shape_.ranks);
    const Traffic ids{scans * arguments.tokens * shape_.top_k * arguments.id_bytes};
    const int blocks =
        std::min(blocks_for(ids), static_cast<int>(divide_up(scans, std::min<std::size_t>(warps_, kFewestWarps))));
    run(launch_of(relay_.census, blocks, {}, scans, 0), arguments, stream);
    run(sending, arguments, stream);
  }
  if (!arguments.halves.receive) return;
  run({relay_.survey, {1, warps_, 0, true}}, arguments, stream);
  const Traffic rows = forwarded(arguments.max_tokens, shape_.token_bytes + shape_.scale_bytes + shape_.extra_bytes);
  run(launch_of(relay_.forward, std::max(blocks_for(rows), sending.shape.blocks), rows, 0, 0), arguments, stream);
}

void Scheduler::queue(CombineArguments& arguments, bool stages, Stream stream) const {
  if (arguments.halves.send) take_turn(arguments.site, false, stream);
  run(schedule(arguments, stages), arguments, stream);
}

void Scheduler::queue_slots(const CombineArguments& arguments, Stream stream) const {
  const std::int64_t values = std::int64_t{arguments.tokens} * shape_.top_k +
                              std::min<std::int64_t>(arguments.y_rows, shape_.rows) * shape_.weights_in_row();
  const Traffic traffic{values * sizeof(float)};
  take_turn(arguments.site, false, stream);
  run(launch_of(combine_weights_, blocks_for(traffic), traffic, 0, 0), arguments, stream);
}

void Scheduler::queue(const SaveArguments& arguments, Stream stream) const {
  Traffic traffic{arguments.bytes};
  for (const ArrayCopy& array : std::span(arguments.arrays).first(arguments.array_count))
    traffic.known_bytes += array.rows * array.row_bytes;
  run(launch_of(save_routing_, blocks_for(traffic), traffic, 0, 0), arguments, stream);
}

void Scheduler::take_turn(const Site& site, bool of_dispatch, Stream stream) const {
  if (shape_.spans_nodes() && site.shared)
    run({relay_.turn, {1, 1, 0, true}}, TurnArguments{site, of_dispatch}, stream);
}

// A rank serves its clients whatever its own batch is.
Scheduler::Traffic Scheduler::forwarded(int max_tokens, std::size_t row_bytes) const {
  return {0, row_bytes * max_tokens * (shape_.top_k + std::min(shape_.top_k, shape_.spread.nodes))};
}

Launch Scheduler::schedule(DispatchArguments& arguments) const {
  const std::size_t row_bytes =
      shape_.token_bytes + shape_.scale_bytes + shape_.extra_bytes + std::size_t{12} * shape_.top_k;
  const std::size_t token_traffic = row_bytes * shape_.fan_out + shape_.input_bytes;
  const bool arranges = arguments.halves.receive && arguments.arranges;
  Traffic traffic{arguments.halves.send || arranges ? token_traffic * arguments.tokens : 0,
                  arranges ? token_traffic * (arguments.max_tokens - arguments.tokens) : 0};
  if (arranges && shape_.zero_unused)
    traffic.known_bytes += row_bytes * arguments.capacity * (shape_.padded() ? shape_.most_experts : 1);
  int blocks = blocks_for(traffic);
  if (!shape_.by_expert() && !shape_.spans_nodes()) {
    const int speakers = most_speakers(warp_size_);
    if (!on_cpu() && traffic.known_bytes + traffic.possible_bytes <= speakers * kSpeakerBytes)
      blocks = std::min(blocks, speakers);
    if (blocks <= speakers) arguments.tallied = experts_to_tally(arguments.tokens, blocks);
  }
  arguments.posts_last = device_is_shared_ && dispatch_.vector.can_start_early;
  // A GPU's stores need not be waited for, so there the bulk path gains only in the receiver's own copies.
  const bool bulk = (on_cpu() || force_bulk_ || arguments.arranges) && wants_bulk(dispatch_, traffic, blocks);
  arguments.staging_bytes = bulk && !on_cpu() ? kDispatchStagingBytes : 0;

  // If there are enough warps, each gets one part, and a token's side bytes and description get one each.
  const int warps_for_token = blocks * working_warps(traffic, blocks) / std::max(arguments.tokens, 1);
  const bool has_side_bytes = arguments.scales != nullptr || arguments.extra != nullptr;
  const int other_parts = has_side_bytes && warps_for_token >= 8 ? 2 : 1;
  if (shape_.quantize == Quantize::none) {
    arguments.cut =
        cut_rows(shape_.token_bytes, warps_for_token - other_parts, std::max(64, 16 * warp_size_), arguments.tokens);
  } else if (shape_.quantize == Quantize::fp8_per_token) {
    // Each piece reads the whole row for its scale.
    const std::uint32_t piece =
        round_up(divide_up(shape_.hidden, std::clamp(warps_for_token - other_parts, 1, 4)), 1024);
    arguments.cut = {static_cast<int>(divide_up(shape_.hidden, piece)), 0, piece};
  } else {
    arguments.cut =
        cut_rows(shape_.hidden, warps_for_token - other_parts, std::max(128, 16 * warp_size_), arguments.tokens);
  }
  arguments.cut.parts = arguments.cut.pieces + other_parts;

  const std::uint32_t local_piece =
      arguments.staging_bytes != 0 ? arguments.staging_bytes : (on_cpu() ? kCpu : kGpu).local_piece_bytes;
  arguments.local_cut = cut_rows(shape_.token_bytes, static_cast<int>(divide_up(shape_.token_bytes, local_piece)),
                                 std::max(64, 16 * warp_size_), 1);
  arguments.local_cut.parts +=
      (shape_.scale_bytes != 0 && shape_.column_bytes == 0 ? 1 : 0) + (shape_.extra_bytes != 0 ? 1 : 0);
  const std::size_t parts =
      arguments.halves.send ? static_cast<std::size_t>(arguments.tokens) * arguments.cut.parts : 0;
  Launch launch = launch_of(bulk ? *dispatch_.bulk : dispatch_.vector, blocks, traffic, parts, arguments.staging_bytes);
  if (!arguments.halves.send && !arranges) launch.shape.warps = std::min(launch.shape.warps, kAwaitingWarps);
  // A block plans each tile in which it has parts once more.
  arguments.deal = deal(arguments.cut, arguments.tokens, launch.shape, arguments.tokens <= shape_.tile_tokens);
  return launch;
}

// For each block, or 0 if their bins would not fit in one tile.
int Scheduler::experts_to_tally(int tokens, int blocks) const {
  const int each = divide_up(shape_.experts, blocks);
  const bool fits =
      each <= kMaxTallied && tokens <= shape_.tile_tokens && divide_up(tokens, 32) * (shape_.bins + each) <= kPlanWords;
  return fits ? each : 0;
}

Launch Scheduler::schedule(CombineArguments& arguments, bool stages) const {
  const auto tokens = static_cast<std::size_t>(arguments.tokens);
  const std::size_t likely_rows = tokens * shape_.fan_out;
  const auto most_staged = static_cast<std::size_t>(stages ? std::min<std::int64_t>(arguments.y_rows, shape_.rows) : 0);
  const std::size_t likely_staged = std::min(likely_rows, most_staged);
  const std::size_t gathered = arguments.halves.receive ? likely_rows + tokens * (1 + arguments.bias_count) : 0;
  Traffic traffic{(gathered + 2 * likely_staged) * shape_.result_bytes,
                  2 * (most_staged - likely_staged) * shape_.result_bytes};
  if (shape_.spans_nodes() && arguments.halves.receive)
    traffic.possible_bytes += forwarded(shape_.max_tokens, shape_.result_bytes).possible_bytes;
  for (int i = 0; i < arguments.kept_count; ++i) traffic.known_bytes += 2 * arguments.kept[i].bytes;
  // One block keeps a few weights sooner than several can agree that they have.
  const bool lone = traffic.known_bytes + traffic.possible_bytes <= kLoneBlockBytes && !arguments.halves.receive;
  const int blocks = lone ? 1 : blocks_for(traffic);
  const bool bulk = wants_bulk(combine_, traffic, blocks);
  arguments.staging_bytes = bulk && !on_cpu() ? kCombineStagingBytes : 0;
  const bool packed = shape_.packed_bytes != 0;
  arguments.cut = cut_rows(packed ? shape_.hidden : shape_.result_bytes,
                           blocks * working_warps(traffic, blocks) / std::max(arguments.tokens, 1),
                           std::max(packed ? 128 : 64, 16 * warp_size_), arguments.tokens);
  const std::size_t parts = arguments.halves.receive ? tokens * arguments.cut.parts : 0;
  Launch launch = launch_of(bulk ? *combine_.bulk : combine_.vector, blocks, traffic, parts, arguments.staging_bytes);
  if (lone && !stages) launch.shape.warps = std::min(launch.shape.warps, kPostingWarps);
  if (arguments.staging_bytes != 0 && !stages && fills_device_) {
    arguments.staging_bytes = kSummingStagingBytes;
    arguments.cut = cut_rows(shape_.result_bytes, static_cast<int>(divide_up(shape_.result_bytes, kSummingPieceBytes)),
                             16 * warp_size_, arguments.tokens);
    launch.shape = {blocks, kSummingWarps, std::size_t{kSummingStagingBytes} * kSummingWarps, true};
  }
  arguments.deal = deal(arguments.cut, arguments.tokens, launch.shape, true);
  return launch;
}

// An idle block costs a GPU little, and a CPU much.
int Scheduler::blocks_for(Traffic traffic) const {
  const std::size_t bytes = traffic.known_bytes + traffic.possible_bytes / (on_cpu() ? 4 : 1);
  const std::size_t wanted = on_cpu() ? bytes / kCpu.bytes_per_block
                                      : std::max(bytes / kGpu.bytes_per_block, std::min(bytes / kFewBytes, kFewBlocks));
  return static_cast<int>(std::clamp<std::size_t>(wanted, 1, max_blocks_));
}

// A brief kernel takes at most half an SM's registers, so that the next can start beside it.
int Scheduler::most_warps(Traffic traffic, int blocks) const {
  const bool brief = (traffic.known_bytes + traffic.possible_bytes) / blocks <= kBriefBytes;
  return brief && dispatch_.vector.can_start_early ? warps_ / 2 : warps_;
}

// Such a kernel also keeps some warps free to wait.
int Scheduler::working_warps(Traffic traffic, int blocks) const {
  const int warps = most_warps(traffic, blocks);
  return warps < warps_ ? warps - 2 : warps;
}

bool Scheduler::wants_bulk(const Kernels& kernels, Traffic traffic, int blocks) const {
  return kernels.bulk && (force_bulk_ || traffic.known_bytes / blocks >= (on_cpu() ? kCpu : kGpu).bulk_bytes);
}

// Pieces are whole units: rounds of 16 bytes or values a lane. Those of all rows can be counted in an int.
Cut Scheduler::cut_rows(std::uint32_t row_size, int pieces_wanted, std::uint32_t unit, int rows) const {
  const auto allowed = static_cast<std::uint32_t>((1 << 30) / std::max(rows, 1024));
  const std::uint32_t fewest = divide_up(row_size, (on_cpu() ? kCpu : kGpu).max_piece_size);
  const std::uint32_t wanted = std::min(allowed, std::max<std::uint32_t>(std::max(pieces_wanted, 1), fewest));
  const std::uint32_t piece_size = round_up(divide_up(row_size, wanted), unit);
  const auto pieces = static_cast<int>(divide_up(row_size, piece_size));
  return {pieces, pieces, piece_size};
}

// A GPU's memory is fastest when all blocks work in one neighbourhood, and a CPU's when each thread has a long run.
Deal Scheduler::deal(const Cut& cut, int rows, const LaunchShape& shape, bool may_interleave) const {
  const int parts = std::max(1, rows * cut.parts);
  const int share = divide_up(parts, shape.blocks);
  if (on_cpu() || !may_interleave) return {share, shape.warps, shape.warps / cut.parts, shape.warps % cut.parts, share};
  const int warps = divide_up(share, divide_up(share, shape.warps));
  const int step = warps * shape.blocks;
  return {warps, warps, step / cut.parts, step % cut.parts, parts};
}

// A small block starts and syncs sooner, but one that starts early has the time, and a use for spare warps.
Launch Scheduler::launch_of(KernelEntry kernel, int blocks, Traffic traffic, std::size_t parts,
                            std::uint32_t staging_bytes) const {
  const std::size_t bytes = traffic.known_bytes + traffic.possible_bytes;
  const std::size_t fewest = kernel.can_start_early ? warps_ / 2 : kFewestWarps;
  const std::size_t wanted = std::max({divide_up(parts, blocks), bytes / blocks / kBytesPerWarp, fewest});
  const auto warps = static_cast<int>(std::min<std::size_t>(wanted, most_warps(traffic, blocks)));
  return {kernel, {blocks, warps, std::size_t{staging_bytes} * warps, true}};
}

}  // namespace warpwire::detail::moe
