#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "bench/channel_bench.hpp"

namespace warpwire::bench {
namespace {

const char* name_of(Primitive primitive) { return std::array{"put", "get", "barrier"}[static_cast<int>(primitive)]; }
const char* name_of(Callers callers) { return std::array{"thread", "warp", "block"}[static_cast<int>(callers)]; }

const char* meaning_of_latency(const Manner& manner) {
  if (manner.primitive == Primitive::get) return "until the data may be read";
  return manner.by_signal ? "half of a put and its answer" : "until the source may be reused";
}

}  // namespace

std::string as_table(const ChannelReport& report) {
  const Manner& manner = report.manner;
  const auto verdict = [](const ChannelResult& result) { return result.verified ? "exact" : "WRONG"; };
  std::string text = fmt::format("{} by a {} on {} ({})\n", name_of(manner.primitive), name_of(manner.callers),
                                 report.setting.device, report.setting.backend);
  if (manner.primitive == Primitive::barrier) {
    text += fmt::format("  {} ranks: {:.2f} us, {}\n", report.setting.ranks, report.results[0].latency_us,
                        verdict(report.results[0]));
  } else {
    text += fmt::format("  path       {}, between ranks 0 and 1; complete by {}\n", bench::name_of(manner.path),
                        manner.by_signal ? "signal" : "flush");
    text += fmt::format("  latency    one transfer at a time: {}\n", meaning_of_latency(manner));
    text += fmt::format("  bandwidth  a batch of transfers, completed once, from {} block{}\n\n", report.blocks,
                        report.blocks == 1 ? "" : "s");
    text += fmt::format("{:>11} {:>12} {:>10}  {}\n", "bytes", "latency us", "GB/s", "check");
    for (const ChannelResult& result : report.results) {
      text += fmt::format("{:>11} {:>12.2f} {:>10.3f}  {}\n", result.bytes, result.latency_us,
                          result.gigabytes_per_second, verdict(result));
    }
  }
  return text + report.setting.caveat();
}

std::string as_json(const ChannelReport& report) {
  const bool moves_bytes = report.manner.primitive != Primitive::barrier;
  nlohmann::ordered_json object{{"backend", report.setting.backend},
                                {"device", report.setting.device},
                                {"ranks", report.setting.ranks},
                                {"scope", name_of(report.manner.callers)}};
  if (moves_bytes) object["path"] = bench::name_of(report.manner.path);
  for (const ChannelResult& result : report.results) {
    nlohmann::ordered_json& row = object["results"].emplace_back();
    if (moves_bytes) row["bytes"] = result.bytes;
    row["latency_us"] = rounded(result.latency_us);
    if (moves_bytes) row["gigabytes_per_second"] = rounded(result.gigabytes_per_second);
    row["verified"] = result.verified;
  }
  return object.dump(2) + "\n";
}

}  // namespace warpwire::bench
