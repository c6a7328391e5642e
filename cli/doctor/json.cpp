#include <nlohmann/json.hpp>

#include "bench/sweep.hpp"
#include "doctor/report.hpp"

namespace warpwire::doctor {
namespace {

using Object = nlohmann::ordered_json;

Object or_null(const std::string& text) { return text.empty() ? Object() : Object(text); }
Object or_null(std::optional<int> number) { return number ? Object(*number) : Object(); }

Object json_of(const Gpu& gpu, const Report& report) {
  Object object{{"vendor", gpu.vendor},
                {"pci", gpu.pci},
                {"arch", gpu.arch},
                {"name", or_null(gpu.name)},
                {"ordinal", or_null(gpu.ordinal)}};
  if (gpu.kfd) {
    object.update({{"kfd_node", gpu.kfd->node},
                   {"hive", gpu.kfd->hive},
                   {"partition", gpu.kfd->partition},
                   {"partitions", gpu.kfd->partitions},
                   {"general_engines", gpu.kfd->general_engines},
                   {"xgmi_engines", gpu.kfd->xgmi_engines}});
  }
  Object& links = object["links"] = Object::array();
  for (const Link& link : gpu.links) {
    links.push_back({{"to", link.to}, {"kind", link.kind}, {"peer_access", link.peer_access}});
    if (!gpu.kfd) continue;
    const detail::KfdLink& in_kfd = *gpu.kfd->link_to(report.gpus[link.to].kfd->node);
    links.back().update({{"weight", in_kfd.weight}, {"engine_mask", in_kfd.engines}});
  }
  return object;
}

}  // namespace

std::string as_json(const Report& report) {
  Object all;
  for (const char* list : {"gpus", "runtimes", "cards", "paths", "findings"}) all[list] = Object::array();
  for (const Gpu& gpu : report.gpus) all["gpus"].push_back(json_of(gpu, report));
  for (const Runtime& runtime : report.runtimes) {
    all["runtimes"].push_back({{"name", runtime.name},
                               {"file", or_null(runtime.file)},
                               {"version", or_null(runtime.version)},
                               {"release", or_null(runtime.release)},
                               {"devices", or_null(runtime.devices)},
                               {"error", or_null(runtime.trouble)}});
  }
  for (const detail::Card& card : report.cards)
    all["cards"].push_back({{"name", card.name}, {"rdma", card.rdma}, {"pci", or_null(card.pci_address)}});
  for (const Trial& trial : report.trials) {
    all["paths"].push_back({{"backend", trial.backend},
                            {"from", trial.from},
                            {"to", trial.to},
                            {"path", bench::name_of(trial.path)},
                            {"works", trial.trouble.empty()},
                            {"error", or_null(trial.trouble)}});
  }
  for (const Finding& finding : report.findings) {
    all["findings"].push_back(
        {{"severity", name_of(finding.severity)}, {"topic", finding.topic}, {"text", finding.text}});
  }
  // Paths and variables need not be UTF-8.
  return all.dump(-1, ' ', false, Object::error_handler_t::replace) + "\n";
}

}  // namespace warpwire::doctor
