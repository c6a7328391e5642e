#include "bench/report.hpp"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace warpwire::bench {

std::string as_table(const Report& report) {
  const MoeOptions& shape = report.config.shape;
  const Setting& setting = report.setting;
  std::string text = fmt::format("MoE dispatch and combine on {} ({})\n", setting.device, setting.backend);
  text +=
      fmt::format("  ranks    {} as {}, each with {} {}{}\n", setting.ranks, report.threads ? "threads" : "processes",
                  report.blocks, setting.backend == "cpu" ? "thread" : "SM", report.blocks == 1 ? "" : "s");
  if (report.nodes > 1)
    text += fmt::format("  nodes    {}; the floor moves only what must cross the network\n", report.nodes);
  text += fmt::format("  shape    {} experts, top-{}, hidden {}; {} out{}, bf16 back\n", shape.num_experts, shape.top_k,
                      shape.hidden, report.config.request.dtype,
                      shape.scale_bytes != 0 ? (report.config.request.quantize ? " from bf16" : " with scales") : "");
  text += fmt::format("  layout   {}{}\n", layout_name(shape.layout),
                      report.config.by_expert() ? ", with a weighted combine" : "");
  text += fmt::format("  routing  {}\n\n", report.config.log ? report.config.request.routing_file : "uniform");

  constexpr auto kLine = "{:>7} {:>7} {:>9} {:>12} {:>12} {:>14} {:>10} {:>9}{}  {}\n";
  const auto columns = [](const Result& result, auto cell_of) {
    std::string cells;
    for (const Figure& figure : result.asked_for) cells += fmt::format(" {:>18}", cell_of(figure));
    return cells;
  };
  const Request& request = report.config.request;
  text += fmt::format(kLine, "tokens", "rounds", "rows", "dispatch us", "combine us", "round trip us", "floor us",
                      "to floor", columns(report.results.at(0), [](const Figure& figure) { return figure.title; }),
                      "check");
  const auto us = [](double value) { return fmt::format("{:.1f}", value); };
  for (const Result& result : report.results) {
    text += fmt::format(
        kLine, result.tokens, result.rounds, result.rows, us(result.dispatch_us), us(result.combine_us),
        us(result.round_trip_us), us(result.floor_us), fmt::format("{:.2f}x", result.round_trip_us / result.floor_us),
        columns(result, [&](const Figure& figure) { return us(figure.us); }), result.verified ? "exact" : "WRONG");
  }
  text +=
      "\nTokens are for each rank and round; rows are those that all ranks received. The floor moves the same\n"
      "bytes with no routing and no synchronisation.\n";
  if (request.quantize) text += "Quantising apart is a kernel of its own and then a dispatch of fp8.\n";
  if (request.tail) text += "A round trip that is timed alone also has a kernel that reads the clock.\n";
  if (setting.shares_gpu()) text += setting.sharing_note();
  if (setting.shares_gpu() && !report.threads)
    text += "Without MPS, processes take turns on a GPU and need milliseconds; then pass --threads.\n";
  return text;
}

std::string as_json(const Report& report) {
  const auto us = [](double value) { return std::round(value * 100) / 100; };
  auto results = nlohmann::ordered_json::array();
  for (const Result& result : report.results) {
    results.push_back({{"tokens", result.tokens},
                       {"rows", result.rows},
                       {"dispatch_us", us(result.dispatch_us)},
                       {"combine_us", us(result.combine_us)},
                       {"round_trip_us", us(result.round_trip_us)},
                       {"floor_us", us(result.floor_us)},
                       {"verified", result.verified}});
    for (const Figure& figure : result.asked_for) results.back()[figure.key] = us(figure.us);
  }
  const MoeOptions& shape = report.config.shape;
  const nlohmann::ordered_json object{{"backend", report.setting.backend},
                                      {"device", report.setting.device},
                                      {"ranks", report.setting.ranks},
                                      {"ranks_on_device", report.setting.ranks_on_device},
                                      {"shape",
                                       {{"experts", shape.num_experts},
                                        {"top_k", shape.top_k},
                                        {"hidden", shape.hidden},
                                        {"dtype", report.config.request.dtype},
                                        {"layout", report.config.request.layout}}},
                                      {"results", results}};
  return object.dump(2) + "\n";
}

}  // namespace warpwire::bench
