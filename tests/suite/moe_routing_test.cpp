// What a combine needs of a dispatch, and routings that are saved for later.
#include "support/moe_rig.hpp"

namespace warpwire::test {
namespace {

const MoeOptions kRoutingOptions{.num_experts = 7, .top_k = 5, .hidden = 48, .max_tokens = 20};

TEST(MoeRouting, TheCallersIdsMayBeOverwrittenBeforeCombine) {
  const Batch batch(kRoutingOptions, {20, 9, 14}, 1);
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, kRoutingOptions);
    rig.upload_inputs(batch);
    const Dispatched got = rig.dispatch(batch.tokens(comm.rank()));
    rig.upload_inputs(Batch(kRoutingOptions, {20, 20, 20}, 2));
    rig.upload_results(batch, got);
    rig.combine(got);
    rig.expect_sums(batch);
  });
}

TEST(MoeRouting, ASavedRoutingOutlivesLaterDispatches) {
  const Batch first(kRoutingOptions, {20, 0, 14}, 1);
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, kRoutingOptions, {.in_output = false});
    const Routing saved = rig.round(first).routing();
    const Dispatched later = rig.round(Batch(kRoutingOptions, {3, 20, 20}, 2));
    rig.upload_results(first, later);
    rig.moe.combine({rig.y, first.received(comm.rank()).count}, saved, rig.out);
    rig.expect_sums(first);
  });
}

TEST(MoeRouting, ASavedRoutingCarriesNewRowsOnAnotherExchange) {
  MoeOptions other = kRoutingOptions;
  other.hidden = 20;
  other.dtype = Dtype::f32;
  other.max_tokens = 25;
  const Batch forward(kRoutingOptions, {20, 0, 14}, 1);
  const Batch backward = Batch(other, {20, 0, 14}, 1).with_new_rows(2);
  on_ranks(3, [&](Communicator& comm) {
    MoeRig gradients(comm, other, {.wide_ids = true});
    const Routing saved = MoeRig(comm, kRoutingOptions, {.wide_ids = true}).round(forward).routing();
    gradients.upload_inputs(backward);
    upload(comm, gradients.ids, std::vector<std::int64_t>(100, 0));
    const Dispatched got = gradients.moe.dispatch({gradients.x, backward.tokens(comm.rank())}, saved,
                                                  {.weights = reinterpret_cast<float*>(gradients.weights)});
    gradients.expect_received(backward, got);
    gradients.upload_results(backward, got);
    // Either stands for the other.
    gradients.moe.combine({got.output, gradients.moe.capacity()}, comm.rank() == 0 ? saved : got, gradients.out);
    gradients.expect_sums(backward);
  });
}

TEST(MoeRouting, CombineWeightsBringsEachSlotsValueHome) {
  const Batch batch(kRoutingOptions, {20, 0, 14}, 1);
  on_ranks(3, [&](Communicator& comm) {
    MoeRig rig(comm, kRoutingOptions);
    const Dispatched got = rig.round(batch);
    std::vector<float> expected = batch.weights(comm.rank());
    for (std::size_t slot = 0; slot < expected.size(); ++slot)
      expected[slot] *= batch.ids(comm.rank())[slot] < 0 ? 0 : -2;
    // Slots of other ranks' experts hold rubbish, which must not come home.
    std::vector<float> g = batch.received(comm.rank()).weights;
    for (float& value : g) value = value == 0 ? 99 : -2 * value;
    const View prepared = on_device(comm, g);
    const View values = comm.allocate_local(prepared.nbytes());
    const View out = on_device(comm, std::vector<float>(expected.size(), 77));
    rig.kernels.fill(rig.out, batch.tokens(comm.rank()) * rig.result_bytes, 0xee);
    comm.barrier();
    // Each kernel follows straight on the one before.
    rig.combine(got);
    rig.kernels.copy(values.data(), prepared.data(), values.nbytes());
    rig.moe.combine_weights({values.data(), rig.moe.capacity()}, got, out.data<float>());
    rig.combine(got);
    rig.moe.combine_weights({values.data(), rig.moe.capacity()}, got, out.data<float>());
    EXPECT_TRUE(same(download<float>(comm, out.data(), expected.size()), expected));
    rig.expect_sums(batch);
  });
}

TEST(MoeRouting, ADispatchedKeepsItsArraysAfterItsExchangeHasClosed) {
  const Batch batch(kRoutingOptions, {20}, 1);
  on_ranks(1, [&](Communicator& comm) {
    const Dispatched got = MoeRig(comm, kRoutingOptions).round(batch);
    MoeRig(comm, kRoutingOptions).expect_received(batch, got);
  });
}

/// Runs `misuse` on one rank after a good round.
void expect_refusal(const std::function<void(MoeRig&, const Dispatched&)>& misuse,
                    const std::vector<std::string>& phrases) {
  on_ranks(1, [&](Communicator& comm) {
    MoeRig rig(comm, kRoutingOptions);
    const Dispatched got = rig.round(Batch(kRoutingOptions, {20}, 1));
    expect_error<InvalidArgument>([&] { misuse(rig, got), comm.synchronize(); }, phrases);
  });
}

TEST(MoeRouting, AStaleDispatchedIsRefused) {
  expect_refusal([](MoeRig& rig, const Dispatched& got) { rig.dispatch(20), rig.combine(got); },
                 {"combine", "stale", "call 1", "call 2"});
  expect_refusal([](MoeRig& rig, const Dispatched& got) { rig.dispatch(20), got.routing(); }, {"routing", "stale"});
}

TEST(MoeRouting, AForeignRoutingIsRefused) {
  expect_refusal([](MoeRig& rig, const Dispatched& got) { MoeRig(rig.comm, kRoutingOptions).combine(got); },
                 {"another exchange"});
  expect_refusal([](MoeRig& rig, const Dispatched&) { rig.combine({}); }, {"did not come from a dispatch"});
  expect_refusal(
      [](MoeRig& rig, const Dispatched& got) {
        MoeExchange(rig.comm, {.num_experts = 8, .top_k = 5, .hidden = 48, .max_tokens = 20})
            .dispatch({rig.x, 20}, got.routing());
      },
      {"num_experts=7", "has 8"});
  expect_refusal(
      [](MoeRig& rig, const Dispatched& got) {
        Communicator other = rig.comm.split(0);
        MoeExchange(other, kRoutingOptions).dispatch({rig.x, 20}, got.routing());
      },
      {"another communicator"});
}

TEST(MoeRouting, AReplayNeedsASavedRoutingOfAsManyTokens) {
  expect_refusal([](MoeRig& rig, const Dispatched& got) { rig.moe.dispatch({rig.x, 19}, got.routing()); },
                 {"19 tokens", "of 20"});
  expect_refusal([](MoeRig& rig, const Dispatched& got) { rig.moe.dispatch({rig.x, 20}, got); }, {"routing()"});
  expect_refusal([](MoeRig& rig, const Dispatched& got) { rig.moe.close(), got.routing(); }, {"closed"});
}

TEST(MoeRouting, ResultsCutShortOfTheLastRowAreRefused) {
  expect_refusal([](MoeRig& rig, const Dispatched& got) { rig.moe.combine({rig.y, 19}, got, rig.out); },
                 {"20 rows were received", "19 were passed"});
}

TEST(MoeRouting, ArraysThatWouldCrashOrRaceAreRefused) {
  const auto ids = [](MoeRig& rig) { return reinterpret_cast<std::int32_t*>(rig.ids); };
  expect_refusal([&](MoeRig& rig, const Dispatched&) { rig.moe.dispatch({nullptr, 3}, ids(rig)); },
                 {"x (288 bytes", "null"});
  expect_refusal([&](MoeRig& rig, const Dispatched&) { rig.moe.dispatch({rig.x, -1}, ids(rig)); }, {"-1"});
  expect_refusal([&](MoeRig& rig, const Dispatched& got) { rig.moe.dispatch({got.tokens, 3}, ids(rig)); },
                 {"x (", "overlaps"});
  expect_refusal([&](MoeRig& rig, const Dispatched&) { rig.moe.dispatch({rig.x, 3}, ids(rig), {.scales = rig.x}); },
                 {"scale_bytes=0"});
  expect_refusal([](MoeRig& rig, const Dispatched& got) { rig.moe.combine({rig.y, 20}, got, got.output); },
                 {"out (", "overlaps"});
  expect_refusal([](MoeRig& rig, const Dispatched& got) { rig.moe.combine({rig.y, 20}, got, rig.out + 1); },
                 {"not aligned"});
}

}  // namespace
}  // namespace warpwire::test
