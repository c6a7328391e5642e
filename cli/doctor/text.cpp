// The report for a terminal. The partitions of a package share a row, so that 64 of them fit a screen.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "bench/sweep.hpp"
#include "doctor/report.hpp"

namespace warpwire::doctor {
namespace {

using Row = std::vector<std::string>;
using Package = std::vector<const Gpu*>;

/// Columns are aligned, and the last is wrapped.
std::string section(const std::string& title, const std::vector<Row>& rows, const std::string& if_empty = "none") {
  constexpr std::size_t kLineWidth = 120;
  std::map<std::size_t, std::size_t> widths;
  for (const Row& row : rows) {
    for (std::size_t at = 0; at < row.size(); ++at) widths[at] = std::max(widths[at], row[at].size());
  }
  std::string text = title + "\n" + (rows.empty() ? "  " + if_empty + "\n" : "");
  for (const Row& row : rows) {
    std::string line = " ";
    for (std::size_t at = 0; at + 1 < row.size(); ++at) line += fmt::format(" {:{}} ", row[at], widths[at]);
    const std::size_t indent = line.size();
    std::istringstream words(row.back());
    for (std::string word; words >> word; line += " " + word) {
      if (line.size() > indent && line.size() + word.size() >= kLineWidth)
        text += std::exchange(line, std::string(indent, ' ')) + "\n";
    }
    text += line + "\n";
  }
  return text + "\n";
}

/// "2-9,12"
std::string as_runs(const std::set<int>& numbers) {
  Row runs;
  for (const int first : numbers) {
    if (numbers.contains(first - 1)) continue;
    int last = first;
    while (numbers.contains(last + 1)) ++last;
    runs.push_back(last == first ? std::to_string(first) : fmt::format("{}-{}", first, last));
  }
  return runs.empty() ? "-" : fmt::format("{}", fmt::join(runs, ","));
}

std::vector<Package> packages_of(const Report& report) {
  std::vector<Package> packages;
  for (const Gpu& gpu : report.gpus) {
    const auto home = std::ranges::find_if(packages, [&](const Package& package) {
      return gpu.kfd && gpu.kfd->partitions > 1 && package[0]->pci.starts_with(gpu.pci.substr(0, gpu.pci.size() - 1));
    });
    (home == packages.end() ? packages.emplace_back() : *home).push_back(&gpu);
  }
  return packages;
}

std::string gpu_section(const Report& report, const std::vector<Package>& packages) {
  if (packages.empty()) return section("GPUs", {});
  std::vector<Row> rows{{"GPU", "vendor", "PCI", "arch", "ordinals"}};
  if (report.has_vendor("amd")) rows[0].insert(rows[0].end(), {"KFD nodes", "partitions", "hive", "engines"});
  for (const Package& package : packages) {
    std::set<int> ordinals;
    std::set<int> nodes;
    std::string name = "-";
    for (const Gpu* part : package) {
      if (part->ordinal) ordinals.insert(*part->ordinal);
      if (part->kfd) nodes.insert(part->kfd->node);
      if (!part->name.empty()) name = part->name;
    }
    const Gpu& gpu = *package[0];
    Row row{std::to_string(rows.size() - 1), gpu.vendor, gpu.pci, gpu.arch.empty() ? "-" : gpu.arch, as_runs(ordinals)};
    if (const auto& kfd = gpu.kfd) {
      row.insert(row.end(),
                 {as_runs(nodes), std::to_string(package.size()), kfd->hive == 0 ? "-" : std::to_string(kfd->hive),
                  fmt::format("{} + {} XGMI", kfd->general_engines, kfd->xgmi_engines)});
    }
    row.resize(rows[0].size(), "-");
    row.push_back(name);
    rows.push_back(std::move(row));
  }
  rows[0].emplace_back("name");
  return section("GPUs", rows);
}

std::string link_cell(const Report& report, const Package& from, const Package& to) {
  std::set<std::string> kinds;
  for (const Gpu* gpu : from) {
    for (const Link& link : gpu->links) {
      const Gpu& peer = report.gpus[link.to];
      if (std::ranges::count(to, &peer) == 0) continue;
      const std::uint64_t engines = gpu->kfd ? gpu->kfd->link_to(peer.kfd->node)->engines : 0;
      kinds.insert(link.kind + (std::has_single_bit(engines) ? fmt::format("/{}", std::countr_zero(engines)) : "") +
                   (link.peer_access ? "" : "!"));
    }
  }
  return kinds.empty() ? "-" : fmt::format("{}", fmt::join(kinds, ","));
}

std::string link_section(const Report& report, const std::vector<Package>& packages) {
  if (report.gpus.size() < 2) return "";
  std::vector<Row> rows{{""}};
  for (std::size_t from = 0; from < packages.size(); ++from) {
    rows[0].push_back(std::to_string(from));
    rows.push_back({std::to_string(from)});
    for (const Package& to : packages) rows.back().push_back(link_cell(report, packages[from], to));
  }
  return section("Links, from row to column (/N: the one SDMA engine recommended; !: no peer access)", rows);
}

std::string path_section(const Report& report) {
  std::map<std::pair<std::string, Path>, std::map<std::string, Row>> pairs_by_trouble;
  for (const Trial& trial : report.trials)
    pairs_by_trouble[{trial.backend, trial.path}][trial.trouble].push_back(fmt::format("{}>{}", trial.from, trial.to));
  std::vector<Row> rows;
  for (const auto& [way, outcomes] : pairs_by_trouble) {
    for (const auto& [trouble, pairs] : outcomes) {
      const std::string list = fmt::format("{}", fmt::join(pairs, " "));
      rows.push_back({way.first, bench::name_of(way.second), trouble.empty() ? "works" : "FAILS",
                      trouble.empty() ? list : fmt::format("{}: {}", list, trouble)});
    }
  }
  return section("Paths, between ordinals", rows, "not tried, as --sysfs-root is given");
}

std::string runtime_section(const Report& report) {
  std::vector<Row> rows;
  for (const Runtime& runtime : report.runtimes) {
    Row facts;
    if (!runtime.version.empty()) facts.push_back(runtime.version);
    if (!runtime.release.empty()) facts.push_back("ROCm " + runtime.release);
    if (!runtime.file.empty()) facts.push_back(runtime.file);
    if (runtime.devices) facts.push_back(fmt::format("{} visible", *runtime.devices));
    if (!runtime.trouble.empty()) facts.push_back("not usable: " + runtime.trouble);
    rows.push_back({runtime.name, fmt::format("{}", fmt::join(facts, ", "))});
  }
  return section("Runtimes", rows);
}

}  // namespace

std::string as_text(const Report& report) {
  const std::vector<Package> packages = packages_of(report);
  std::vector<Row> cards;
  cards.reserve(report.cards.size());
  for (const detail::Card& card : report.cards)
    cards.push_back({card.name, card.rdma ? "RDMA" : "TCP", card.pci_address.empty() ? "-" : card.pci_address});
  std::vector<Row> findings;
  findings.reserve(report.findings.size());
  for (const Finding& finding : report.findings) findings.push_back({name_of(finding.severity), finding.text});
  std::string text = gpu_section(report, packages) + link_section(report, packages) + path_section(report) +
                     runtime_section(report) + section("Network cards", cards) + section("Findings", findings);
  text.pop_back();
  return text;
}

}  // namespace warpwire::doctor
