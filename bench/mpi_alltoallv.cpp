// The usual way to exchange MoE tokens on CPUs (pack, MPI_Alltoallv, unpack, sum), timed in turns with warpwire.
// It gets the same routing and the same vectorised sum, and its buffers are allocated once.
//
//   mpirun -n 2 mpi_alltoallv --tokens 128,4096
#include <fmt/format.h>
#include <mpi.h>

#include <CLI/CLI.hpp>
#include <numeric>

#include "bench/exchange_rig.hpp"
#include "bench/stopwatch.hpp"
#include "warpwire/device/rows.hpp"

namespace warpwire::bench {
namespace {

class MpiExchange {
 public:
  MpiExchange(const Config& config, const Round& round, int rank, int ranks)
      : round_(round),
        rank_(rank),
        tokens_(round.tokens(rank)),
        top_k_(config.shape.top_k),
        field_bytes_{config.token_bytes(), static_cast<std::size_t>(config.shape.scale_bytes),
                     top_k_ * sizeof(std::int32_t), top_k_ * sizeof(float)},
        packed_bytes_(std::reduce(field_bytes_.begin(), field_bytes_.end())),
        result_bytes_(config.result_bytes()),
        sent_(ranks),
        received_(ranks),
        destinations_(tokens_) {
    const std::size_t capacity = tokens_ * ranks;
    for (std::size_t field = 0; field < kFields; ++field) {
      inputs_[field].resize(tokens_ * field_bytes_[field]);
      outputs_[field].resize(capacity * field_bytes_[field]);
    }
    std::memcpy(inputs_[kIds].data(), round.ids({rank, 0}), inputs_[kIds].size());
    std::memcpy(inputs_[kWeights].data(), round.weights({rank, 0}), inputs_[kWeights].size());
    for (int expert = 0; expert < config.shape.num_experts; ++expert) owners_.push_back(round.owner(expert));
    for (auto* buffer : {&outbox_, &inbox_}) buffer->resize(capacity * packed_bytes_);
    for (auto* buffer : {&results_, &returned_}) buffer->resize(capacity * result_bytes_);
    out_.resize(tokens_ * result_bytes_);
  }

  void round_trip() {
    plan();
    pack();
    exchange(outbox_, sent_, inbox_, received_, packed_bytes_);
    unpack();
    exchange(results_, received_, returned_, sent_, result_bytes_);
    sum();
  }

  /// Runs a round trip on new data, and checks its rows through `patterns`.
  void run_checked(Patterns& patterns) {
    patterns.fill({inputs_[kRow].data(), field_bytes_[kRow]}, Pattern::bytes, round_.sent_keys(rank_));
    patterns.fill({inputs_[kScales].data(), field_bytes_[kScales]}, Pattern::other_bytes, round_.sent_keys(rank_));
    patterns.fill({results_.data(), result_bytes_}, Pattern::bf16, round_.result_keys(rank_));
    round_trip();
    patterns.check({outputs_[kRow].data(), field_bytes_[kRow]}, Pattern::bytes, round_.received_keys(rank_));
    patterns.check({outputs_[kScales].data(), field_bytes_[kScales]}, Pattern::other_bytes,
                   round_.received_keys(rank_));
    // It rounds once, wherever the ranks are.
    std::vector<int> everyone(sent_.rows.size());
    std::iota(everyone.begin(), everyone.end(), 0);
    patterns.check({out_.data(), result_bytes_}, Pattern::bf16, round_.summed_keys(rank_, {everyone}),
                   static_cast<int>(top_k_));
  }

 private:
  enum Field { kRow, kScales, kIds, kWeights, kFields };
  using Buffer = std::vector<std::byte>;

  struct Counts {
    explicit Counts(int ranks) : rows(ranks), starts(ranks) {}
    std::vector<int> rows;
    std::vector<int> starts;
  };

  void plan() {
    std::ranges::fill(sent_.rows, 0);
    const auto* ids = reinterpret_cast<const std::int32_t*>(inputs_[kIds].data());
    for (std::size_t token = 0; token < tokens_; ++token) {
      std::vector<Place>& places = destinations_[token];
      places.clear();
      for (std::size_t slot = token * top_k_; slot < (token + 1) * top_k_; ++slot) {
        const int owner = owners_[ids[slot]];
        if (std::ranges::count(places, owner, &Place::rank) == 0) places.push_back({owner, sent_.rows[owner]++});
      }
    }
    MPI_Alltoall(sent_.rows.data(), 1, MPI_INT, received_.rows.data(), 1, MPI_INT, MPI_COMM_WORLD);
    for (Counts* counts : {&sent_, &received_})
      std::exclusive_scan(counts->rows.begin(), counts->rows.end(), counts->starts.begin(), 0);
  }

  std::size_t outgoing_row(Place place) const { return sent_.starts[place.rank] + place.row; }

  void pack() {
    for (std::size_t token = 0; token < tokens_; ++token) {
      for (const Place place : destinations_[token]) {
        std::byte* to = &outbox_[outgoing_row(place) * packed_bytes_];
        for (std::size_t field = 0; field < kFields; to += field_bytes_[field++]) {
          std::memcpy(to, inputs_[field].data() + token * field_bytes_[field], field_bytes_[field]);
        }
      }
    }
  }

  void unpack() {
    const std::byte* from = inbox_.data();
    for (int row = 0; row < received_.starts.back() + received_.rows.back(); ++row) {
      for (std::size_t field = 0; field < kFields; from += field_bytes_[field++]) {
        std::memcpy(outputs_[field].data() + row * field_bytes_[field], from, field_bytes_[field]);
      }
    }
  }

  static void exchange(const Buffer& from, const Counts& sent, Buffer& to, const Counts& received,
                       std::size_t row_bytes) {
    MPI_Datatype row{};
    MPI_Type_contiguous(static_cast<int>(row_bytes), MPI_BYTE, &row);
    MPI_Type_commit(&row);
    MPI_Alltoallv(from.data(), sent.rows.data(), sent.starts.data(), row, to.data(), received.rows.data(),
                  received.starts.data(), row, MPI_COMM_WORLD);
    MPI_Type_free(&row);
  }

  void sum() {
    RowMover<> mover;
    std::array<const std::byte*, kMaxRowFanOut> rows{};
    for (std::size_t token = 0; token < tokens_; ++token) {
      int count = 0;
      for (const Place place : destinations_[token]) rows[count++] = &returned_[outgoing_row(place) * result_bytes_];
      mover.sum<Bfloat16>(rows.data(), count, &out_[token * result_bytes_], result_bytes_);
    }
  }

  const Round& round_;
  int rank_;
  std::size_t tokens_;
  std::size_t top_k_;
  std::array<std::size_t, kFields> field_bytes_;
  std::size_t packed_bytes_;
  std::size_t result_bytes_;
  Counts sent_;
  Counts received_;
  std::vector<int> owners_;
  std::vector<std::vector<Place>> destinations_;
  std::array<Buffer, kFields> inputs_;
  std::array<Buffer, kFields> outputs_;
  Buffer outbox_, inbox_, results_, returned_, out_;
};

bool compare(Communicator& comm, const Config& config, int tokens) {
  constexpr int kReplays = 15;
  ExchangeRig ours(comm, config, tokens);
  const std::vector<Round> rounds = make_rounds(config, comm.size(), tokens);
  MpiExchange theirs(config, rounds[0], comm.rank(), comm.size());
  Patterns patterns(comm, static_cast<std::size_t>(tokens) * std::max(comm.size(), config.shape.top_k));
  ours.load(rounds);
  theirs.run_checked(patterns);
  const bool all_right = on_all_ranks(comm, ours.run_checked(0, patterns) && patterns.wrong_elements() == 0);

  const int passes = std::max(1, 2048 / tokens);
  std::array<std::vector<double>, 2> times;
  for (int replay = 0; replay < kReplays; ++replay) {
    for (const int side : {0, 1}) {
      MPI_Barrier(MPI_COMM_WORLD);
      const double start = MPI_Wtime();
      for (int pass = 0; pass < passes; ++pass) side == 0 ? ours.combine(0, ours.dispatch(0)) : theirs.round_trip();
      MPI_Barrier(MPI_COMM_WORLD);
      times[side].push_back((MPI_Wtime() - start) * 1e6 / passes);
    }
  }
  comm.synchronize();
  const double our_us = median(times[0]);
  const double their_us = median(times[1]);
  if (comm.rank() == 0) {
    fmt::print("{:>7} {:>12.1f} {:>12.1f} {:>7.2f}x  {}\n", tokens, our_us, their_us, their_us / our_us,
               all_right ? "exact" : "WRONG");
  }
  return all_right;
}

int run(int argc, char** argv) {
  Request request;
  request.tokens = {128, 4096};
  request.blocks = 1;  // As MPI has.
  CLI::App app("The round trip of warpwire and of MPI_Alltoallv, on the CPU. Start it with mpirun.");
  app.add_option("--model", request.model)->check(CLI::IsMember(model_names()));
  app.add_option("--tokens", request.tokens)->delimiter(',');
  CLI11_PARSE(app, argc, argv);

  Communicator comm = Communicator::from_env({.backend = "cpu"});
  const Config config = resolve(request, comm.size());
  if (comm.rank() == 0) fmt::print("{:>7} {:>12} {:>12} {:>8}  check\n", "tokens", "warpwire us", "MPI us", "ratio");
  bool right = true;
  for (const int tokens : request.tokens) right &= compare(comm, config, tokens);
  return right ? 0 : 1;
}

}  // namespace
}  // namespace warpwire::bench

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  const int status = warpwire::bench::run(argc, argv);
  MPI_Finalize();
  return status;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
