#include "net/cards.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <memory>
#include <numeric>
#include <optional>
#include <set>

#include "base/system.hpp"
#include "topology/pci_tree.hpp"
#include "warpwire/error.hpp"

namespace warpwire::detail {
namespace {

namespace fs = std::filesystem;

/// The cards that one rank would get.
using Candidate = std::vector<const Card*>;

/// "mlx5_0" of the port "mlx5_0:1", and "eth0" of the address label "eth0:1".
std::string device_of(const std::string& name) { return name.substr(0, name.find(':')); }

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code absent;
  return {fs::directory_iterator(folder, absent), fs::directory_iterator()};
}

/// A virtio card or a sub-function lies below its PCI device, so this takes the last address in the path.
std::string pci_address_of(const fs::path& class_entry) {
  std::error_code absent;
  std::string address;
  for (const fs::path& part : fs::canonical(class_entry / "device", absent)) {
    const std::string& name = part.native();
    const bool is_hex = name.find_first_not_of("0123456789abcdef:.") == std::string::npos;
    if (is_hex && std::ranges::count(name, ':') == 2 && std::ranges::count(name, '.') == 1) address = name;
  }
  return address;
}

std::vector<Card> active_rdma_ports(const fs::path& sysfs) {
  std::vector<Card> cards;
  for (const fs::path& device : entries_of(sysfs / "class/infiniband")) {
    for (const fs::path& port : entries_of(device / "ports")) {
      if (first_line_of(port / "state") != "4: ACTIVE") continue;
      cards.push_back({device.filename().string() + ":" + port.filename().string(), true, pci_address_of(device)});
    }
  }
  std::ranges::sort(cards, {}, &Card::name);
  return cards;
}

/// UCX takes only an interface that has a carrier and an address that a peer could reach.
bool can_carry_tcp(const ifaddrs& entry) {
  if (entry.ifa_addr == nullptr || (entry.ifa_flags & IFF_UP) == 0 || (entry.ifa_flags & IFF_RUNNING) == 0)
    return false;
  if (entry.ifa_addr->sa_family != AF_INET6) return entry.ifa_addr->sa_family == AF_INET;
  return !IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(entry.ifa_addr)->sin6_addr);
}

/// sysfs shows the network namespace that mounted it, which need not be this process's.
std::set<std::string> interfaces_that_are_up() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw_system_error("getifaddrs");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::set<std::string> names;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (can_carry_tcp(*entry)) names.insert(device_of(entry->ifa_name));
  }
  return names;
}

/// The card of that name, or each port of that RDMA device.
Candidate cards_named(const std::vector<Card>& cards, const std::string& name) {
  Candidate found;
  std::vector<std::string> names;
  for (const Card& card : cards) {
    if (card.name == name || (card.rdma && device_of(card.name) == name)) found.push_back(&card);
    names.push_back(card.name);
  }
  if (!found.empty()) return found;
  throw InvalidArgument(fmt::format("The network device \"{}\" does not exist or is down. Those that are up: {}.", name,
                                    names.empty() ? "none" : fmt::format("{}", fmt::join(names, ", "))));
}

Candidate cards_joined_in(const std::vector<Card>& cards, const std::string& entry) {
  Candidate joined;
  for (std::size_t begin = 0; begin <= entry.size();) {
    const std::size_t end = std::min(entry.find('+', begin), entry.size());
    if (end == begin) {
      throw InvalidArgument(fmt::format(R"("{}" lacks a device's name beside a '+'. Write it as "eth1+eth2".)", entry));
    }
    for (const Card* card : cards_named(cards, entry.substr(begin, end - begin))) {
      if (std::ranges::count(joined, card) == 0) joined.push_back(card);
    }
    begin = end + 1;
  }
  const auto rdma = std::ranges::find(joined, true, &Card::rdma);
  const auto tcp = std::ranges::find(joined, false, &Card::rdma);
  if (rdma != joined.end() && tcp != joined.end()) {
    throw InvalidArgument(fmt::format("\"{}\" joins the RDMA port {} with the TCP interface {}. Join only one kind.",
                                      entry, (*rdma)->name, (*tcp)->name));
  }
  return joined;
}

std::vector<Candidate> candidates_for(const std::vector<Card>& cards, const CardRequest& request) {
  std::vector<Candidate> candidates;
  const auto add = [&](const Candidate& candidate) {
    if (std::ranges::count(candidates, candidate) == 0) candidates.push_back(candidate);
  };
  for (const std::string& entry : request.named) {
    if (entry.find('+') != std::string::npos) {
      add(cards_joined_in(cards, entry));
    } else {
      for (const Card* card : cards_named(cards, entry)) add({card});
    }
  }
  if (request.named.empty() && !request.stays_on_host) {
    for (const Card& card : cards) {
      if (card.rdma) add({&card});
    }
  }
  if (candidates.empty()) add(cards_named(cards, device_of(request.interface)));
  return candidates;
}

/// For each rank, the places in `candidates` of those nearest to its GPU. A stripe is as near as its farthest card.
std::vector<std::vector<int>> nearest_candidates(const std::vector<Candidate>& candidates,
                                                 const std::vector<std::string>& gpus) {
  std::optional<PciTree> tree;
  const auto nearness = [&](const std::string& gpu, const Card& card) {
    if (candidates.size() == 1 || gpu.empty() || card.pci_address.empty()) return 0;
    if (!tree) tree.emplace();
    return tree->nearness(gpu, card.pci_address);
  };
  std::vector<std::vector<int>> nearest(gpus.size());
  for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
    int best = 0;
    for (int place = 0; place < std::ssize(candidates); ++place) {
      int least = INT_MAX;
      for (const Card* card : candidates[place]) least = std::min(least, nearness(gpus[rank], *card));
      if (least > best) nearest[rank].clear();
      if (least >= best) nearest[rank].push_back(place);
      best = std::max(best, least);
    }
  }
  return nearest;
}

/// Gives each rank the least used of its choices. Those with the fewest choose first. Any two ranks' choices are nested
/// or disjoint, as subtrees are, so that order leaves the busiest candidate with as few ranks as it can have.
std::vector<int> share_out(const std::vector<std::vector<int>>& choices, std::size_t candidate_count) {
  std::vector<int> order(choices.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int rank) { return std::pair(choices[rank].size(), rank); });
  std::vector<int> users(candidate_count);
  std::vector<int> chosen(choices.size());
  for (const int rank : order) {
    chosen[rank] = std::ranges::min(choices[rank], {}, [&](int place) { return users[place]; });
    ++users[chosen[rank]];
  }
  return chosen;
}

}  // namespace

std::vector<Card> list_cards(const std::string& sysfs) {
  std::vector<Card> cards = active_rdma_ports(sysfs);
  for (const std::string& name : interfaces_that_are_up()) {
    const fs::path entry = fs::path(sysfs) / "class/net" / name;
    const bool is_ours = first_line_of(entry / "ifindex") == std::to_string(if_nametoindex(name.c_str()));
    cards.push_back({name, false, is_ours ? pci_address_of(entry) : ""});
  }
  return cards;
}

std::vector<Card> choose_cards(const std::vector<Card>& cards, const CardRequest& request) {
  if (request.index < 0 || request.index >= std::ssize(request.gpus)) {
    throw InvalidArgument(fmt::format("choose_cards: index {}, but `gpus` has {} entries. Give it one for each rank.",
                                      request.index, request.gpus.size()));
  }
  const std::vector<Candidate> candidates = candidates_for(cards, request);
  const int place = share_out(nearest_candidates(candidates, request.gpus), candidates.size())[request.index];
  std::vector<Card> chosen;
  for (const Card* card : candidates[place]) chosen.push_back(*card);
  return chosen;
}

}  // namespace warpwire::detail
