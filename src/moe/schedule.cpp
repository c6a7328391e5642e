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
constexpr std::uint32_t kCombineStagingBytes = 8192;
constexpr std::size_t kMostSharedBytes = kRoomyNvidiaThreads / 32 * kCombineStagingBytes + (16 << 10);
// Where most SMs take part and it only sums, a few warps with long copies make the best use of the memory. It takes
// more of them if a token has few rows. Rows of one piece gain next to nothing by it, and lose under uneven routing.
constexpr int kSummingWarps = 8;
constexpr int kFewRowsSummingWarps = 12;
constexpr int kFewRows = 4;
constexpr std::uint32_t kSummingPieceBytes = 2048;
constexpr std::uint32_t kSummingStagingBytes = 8 * kSummingPieceBytes;
// A GPU's combine that first copies the results in needs so many times the traffic for the bulk path to pay.
constexpr std::size_t kCopyingFactor = 3;
// Short pieces keep all warps of a long dispatch in the same few rows.
constexpr std::uint32_t kUnstagedPieceBytes = 1024;
// Side bytes are read once for each rank when they are gathered, which pays only while they fill few lines.
constexpr std::uint32_t kMostGatheredBytes = 512;

// The two halves that move no rows run at once, on one SM.
constexpr int kAwaitingWarps = 12;
constexpr int kPostingWarps = 4;
constexpr int kBriefWarps = 16;
constexpr std::size_t kBytesPerWarp = 8 << 10;

// The rest are for each block.
constexpr std::size_t kBriefBytes = 256 << 10;
constexpr int kFewTokens = 2;
// On a GPU the first few blocks pay sooner, as they also share out the experts.
constexpr std::size_t kFewBlocks = 4;
constexpr std::size_t kFewBytes = 2 << 10;
constexpr std::size_t kLoneBlockBytes = 64 << 10;
constexpr std::size_t kSpeakerBytes = 96 << 10;
// A Hopper's SM stores about 50 GB/s, so the blocks that can speak are several times what fills its links.
constexpr std::size_t kStoringSpeakerBytes = 512 << 10;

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
    .bytes_per_block = 16 << 10, .bulk_bytes = 4'000'000, .max_piece_size = 4096, .local_piece_bytes = 2560};

bool may_be_lean(const Site& site) { return site.shape.ranks <= kMaxLeanRanks && site.table.counters == nullptr; }

bool can_gather(const std::byte* rows, std::uint32_t row_bytes) {
  return (reinterpret_cast<std::uintptr_t>(rows) | row_bytes) % kGatheredUnitBytes == 0 &&
         row_bytes <= kMostGatheredBytes;
}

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
    const KernelEntry vector = require(name + (format != Quantize::none ? "_quantized" : "_vector"));
    Kernels kernels{vector, vector, {}};
    // Between nodes the network sets the pace, and there are no bulk kernels.
    if (format != Quantize::none || shape.spans_nodes()) return kernels;
    if (name != "dispatch_experts") kernels.lean = require(name + "_lean");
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
  traffic.tokens = arguments.tokens;
  if (arranges && shape_.zero_unused)
    traffic.known_bytes += row_bytes * arguments.capacity * (shape_.padded() ? shape_.most_experts : 1);
  int blocks = blocks_for(traffic);
  if (!shape_.by_expert() && !shape_.spans_nodes()) {
    const bool only_stores = !arguments.arranges && shape_.quantize == Quantize::none && shape_.ranks > 1;
    blocks = as_speakers(blocks, traffic, only_stores && is_hopper_or_later() ? kStoringSpeakerBytes : kSpeakerBytes);
    if (blocks <= most_speakers(warp_size_)) arguments.tallied = experts_to_tally(arguments.tokens, blocks);
  }
  arguments.posts_last = device_is_shared_ && is_hopper_or_later();
  const Sending sending = sending_of(arguments, traffic, blocks);
  const bool bulk = sending != Sending::vector;
  arguments.staging_bytes = sending == Sending::bulk && !on_cpu() ? kDispatchStagingBytes : 0;

  arguments.cut = cut_tokens(arguments, blocks * working_warps(traffic, blocks), sending);
  const std::uint32_t local_piece =
      arguments.staging_bytes != 0 ? arguments.staging_bytes : (on_cpu() ? kCpu : kGpu).local_piece_bytes;
  arguments.local_cut = cut_rows(shape_.token_bytes, static_cast<int>(divide_up(shape_.token_bytes, local_piece)),
                                 std::max(64, 16 * warp_size_), 1);
  arguments.local_cut.parts +=
      (shape_.scale_bytes != 0 && shape_.column_bytes == 0 ? 1 : 0) + (shape_.extra_bytes != 0 ? 1 : 0);
  const std::size_t parts =
      arguments.halves.send ? static_cast<std::size_t>(arguments.tokens) * arguments.cut.parts : 0;
  const bool lean = may_be_lean(arguments.site) && arguments.tallied != 0 && !arguments.arranges;
  Launch launch = bulk ? bulk_launch(dispatch_, blocks, warps_, arguments.staging_bytes)
                       : launch_of(lean ? dispatch_.lean : dispatch_.vector, blocks, traffic, parts);
  if (!arguments.halves.send && !arranges) launch.shape.warps = std::min(launch.shape.warps, kAwaitingWarps);
  // A block plans each tile in which it has parts once more.
  arguments.deal = deal(arguments.cut, arguments.tokens, launch.shape, arguments.tokens <= shape_.tile_tokens, bulk);
  return launch;
}

// A GPU's stores need not be waited for. So where it has SMs enough, staging gains only in the receiver's own copies,
// and the bulk kernel only by drawing its parts, which takes a batch of one tile.
Scheduler::Sending Scheduler::sending_of(const DispatchArguments& arguments, Traffic traffic, int blocks) const {
  if (!wants_bulk(dispatch_, traffic.known_bytes, blocks)) return Sending::vector;
  if (on_cpu() || arguments.arranges || !fills_device_) return Sending::bulk;
  if (arguments.tokens <= shape_.tile_tokens) return Sending::unstaged;
  return force_bulk_ ? Sending::bulk : Sending::vector;
}

// If there are enough warps, each gets one part, and a token's side bytes and description get one each. A bulk
// kernel that gathers the side bytes for whole bundles needs neither.
Cut Scheduler::cut_tokens(const DispatchArguments& arguments, int warps, Sending sending) const {
  const int warps_for_token = warps / std::max(arguments.tokens, 1);
  const bool has_side_bytes = arguments.scales != nullptr || arguments.extra != nullptr;
  const bool gathers = sending != Sending::vector && !shape_.by_expert() &&
                       can_gather(arguments.scales, shape_.scale_bytes) &&
                       can_gather(arguments.extra, shape_.extra_bytes);
  const int other_parts = gathers ? 0 : (has_side_bytes && warps_for_token >= 8 ? 2 : 1);
  const int pieces = sending == Sending::unstaged ? static_cast<int>(divide_up(shape_.token_bytes, kUnstagedPieceBytes))
                                                  : warps_for_token - other_parts;
  Cut cut{};
  if (shape_.quantize == Quantize::none) {
    cut = cut_rows(shape_.token_bytes, pieces, std::max(64, 16 * warp_size_), arguments.tokens);
  } else if (shape_.quantize == Quantize::fp8_per_token) {
    // Each piece reads the whole row for its scale.
    const std::uint32_t piece = round_up(divide_up(shape_.hidden, std::clamp(pieces, 1, 4)), 1024);
    cut = {static_cast<int>(divide_up(shape_.hidden, piece)), 0, piece};
  } else {
    cut = cut_rows(shape_.hidden, pieces, std::max(128, 16 * warp_size_), arguments.tokens);
  }
  cut.parts = cut.pieces + other_parts;
  return cut;
}

// For each block, or 0 if their bins would not fit in one tile.
int Scheduler::experts_to_tally(int tokens, int blocks) const {
  const int each = divide_up(shape_.experts, blocks);
  const bool fits = each <= kMaxTallied && tokens <= shape_.tile_tokens &&
                    divide_up(tokens, kBundleTokens) * (shape_.bins + each) <= kTallyingPlanWords;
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
  traffic.tokens = arguments.tokens;
  if (shape_.spans_nodes() && arguments.halves.receive)
    traffic.possible_bytes += forwarded(shape_.max_tokens, shape_.result_bytes).possible_bytes;
  for (int i = 0; i < arguments.kept_count; ++i) traffic.known_bytes += 2 * arguments.kept[i].bytes;
  // One block keeps a few weights sooner than several can agree that they have.
  const bool lone = traffic.known_bytes + traffic.possible_bytes <= kLoneBlockBytes && !arguments.halves.receive;
  int blocks = lone ? 1 : blocks_for(traffic);
  if (is_hopper_or_later() && !shape_.spans_nodes()) blocks = as_speakers(blocks, traffic, kBriefBytes);
  const bool bulk = wants_bulk(combine_, traffic.known_bytes / (stages && !on_cpu() ? kCopyingFactor : 1), blocks);
  const bool few_warps = bulk && !on_cpu() && !stages && fills_device_ && shape_.result_bytes > kGpu.max_piece_size;
  const std::uint32_t staging_bytes = few_warps ? kSummingStagingBytes : kCombineStagingBytes;
  arguments.staging_bytes = bulk && !on_cpu() ? staging_bytes : 0;
  const bool packed = shape_.packed_bytes != 0;
  const int pieces = few_warps ? static_cast<int>(divide_up(shape_.result_bytes, kSummingPieceBytes))
                               : blocks * working_warps(traffic, blocks) / std::max(arguments.tokens, 1);
  arguments.cut = cut_rows(packed ? shape_.hidden : shape_.result_bytes, pieces,
                           std::max(packed ? 128 : 64, 16 * warp_size_), arguments.tokens);
  const std::size_t parts = arguments.halves.receive ? tokens * arguments.cut.parts : 0;
  const bool lean = may_be_lean(arguments.site) && !stages && arguments.kept_count == 0;
  const int summing_warps = shape_.fan_out <= kFewRows ? kFewRowsSummingWarps : kSummingWarps;
  Launch launch = bulk ? bulk_launch(combine_, blocks, few_warps ? summing_warps : warps_, arguments.staging_bytes)
                       : launch_of(lean ? combine_.lean : combine_.vector, blocks, traffic, parts);
  if (lone && !stages) launch.shape.warps = std::min(launch.shape.warps, kPostingWarps);
  arguments.deal = deal(arguments.cut, arguments.tokens, launch.shape, true, bulk);
  return launch;
}

// An idle block costs a GPU little, and a CPU much.
int Scheduler::blocks_for(Traffic traffic) const {
  const std::size_t bytes = traffic.known_bytes + traffic.possible_bytes / (on_cpu() ? 4 : 1);
  const std::size_t wanted = on_cpu() ? bytes / kCpu.bytes_per_block
                                      : std::max(bytes / kGpu.bytes_per_block, std::min(bytes / kFewBytes, kFewBlocks));
  return static_cast<int>(std::clamp<std::size_t>(wanted, 1, max_blocks_));
}

// More blocks than can speak must report to a last one, which costs a GPU microseconds. They are worth that only if
// they are many more, and the speakers would have over `bytes_for_each` to move.
int Scheduler::as_speakers(int blocks, Traffic traffic, std::size_t bytes_for_each) const {
  const int speakers = most_speakers(warp_size_);
  const bool many_more = blocks > speakers + speakers / 4;
  const bool heavy = traffic.known_bytes + traffic.possible_bytes > speakers * bytes_for_each;
  return on_cpu() || (many_more && heavy) ? blocks : std::min(blocks, speakers);
}

// A kernel with very few tokens takes half an SM's registers, so that the next can start beside it.
int Scheduler::most_warps(Traffic traffic, int blocks) const {
  const bool brief = (traffic.known_bytes + traffic.possible_bytes) / blocks <= kBriefBytes;
  if (!brief || !is_hopper_or_later()) return warps_;
  return traffic.tokens <= kFewTokens * blocks ? warps_ / 2 : kBriefWarps;
}

// A brief kernel also keeps some warps free to wait.
int Scheduler::working_warps(Traffic traffic, int blocks) const {
  const int warps = most_warps(traffic, blocks);
  return warps < warps_ ? warps - 2 : warps;
}

bool Scheduler::wants_bulk(const Kernels& kernels, std::size_t bytes, int blocks) const {
  return kernels.bulk && (force_bulk_ || bytes / blocks >= (on_cpu() ? kCpu : kGpu).bulk_bytes);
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
Deal Scheduler::deal(const Cut& cut, int rows, const LaunchShape& shape, bool may_interleave, bool bulk) const {
  const int parts = std::max(1, rows * cut.parts);
  const int share = divide_up(parts, shape.blocks);
  // Where the bulk path is forced, a CPU too deals as a GPU does. Tests then run that code with no GPU.
  if ((on_cpu() && !force_bulk_) || !may_interleave)
    return {share, shape.warps, shape.warps / cut.parts, shape.warps % cut.parts, share, false};
  const int warps = divide_up(share, divide_up(share, shape.warps));
  const int step = warps * shape.blocks;
  return {warps, warps, step / cut.parts, step % cut.parts, parts, bulk};
}

// A small block starts and syncs sooner, but one that starts early has the time, and a use for spare warps.
Launch Scheduler::launch_of(KernelEntry kernel, int blocks, Traffic traffic, std::size_t parts) const {
  const std::size_t bytes = traffic.known_bytes + traffic.possible_bytes;
  const std::size_t fewest = kernel.can_start_early ? warps_ / 2 : kFewestWarps;
  const std::size_t wanted = std::max({divide_up(parts, blocks), bytes / blocks / kBytesPerWarp, fewest});
  const auto warps = static_cast<int>(std::min<std::size_t>(wanted, most_warps(traffic, blocks)));
  return {kernel, {blocks, warps, 0, true}};
}

Launch Scheduler::bulk_launch(const Kernels& kernels, int blocks, int warps, std::uint32_t staging_bytes) {
  return {kernels.bulk.value(), {blocks, warps, std::size_t{staging_bytes} * warps, true}};
}

}  // namespace warpwire::detail::moe
