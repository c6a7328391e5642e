#include "proxy/network_share.hpp"

#include "comm/window_memory.hpp"

namespace warpwire::detail {

void NetworkShare::send(Message message) {
  const std::lock_guard lock(mutex_);
  inbox_.push_back(std::move(message));
  has_mail_ = true;
}

void NetworkShare::give(std::unique_ptr<Worker> worker) {
  worker_ = std::move(worker);
  has_worker_ = true;
}

bool NetworkShare::step() noexcept {
  if (has_mail_) {
    const std::lock_guard lock(mutex_);
    taken_.swap(inbox_);
    has_mail_ = false;
  }
  bool worked = !taken_.empty();
  const auto or_fail = [&](const auto& action) {
    try {
      action();
    } catch (const Error&) {
      comm_.errors().keep_from_proxy();
      failed_ = true;
    }
    if (failed_) drop_everything();
  };
  for (const Message& message : taken_) or_fail([&] { take(message); });
  taken_.clear();
  // New requests go out before the worker's turn, and what that ends is reported after it.
  if (worked) or_fail([&] { advance_links(); });
  if (has_worker_) worked |= worker_->progress();
  or_fail([&] { worked |= advance_links(); });
  return worked;
}

void NetworkShare::take(const Message& message) {
  if (const auto* posted = std::get_if<Posted>(&message)) {
    ++pending_;
    if (failed_) return;
    link_to(posted->request.peer).add(posted->request, posted->end);
    active_.insert(posted->request.peer);
  } else if (const auto* heard = std::get_if<Heard>(&message)) {
    if (heard->note.kind == Note::Kind::ask) return answer(heard->peer, heard->note.window);
    if (const auto link = links_.find(heard->peer); link != links_.end()) link->second.hear(heard->note);
  } else if (const auto* freed = std::get_if<Freed>(&message)) {
    if (const auto link = links_.find(freed->peer); link != links_.end()) link->second.forget(freed->window);
  }
}

// What goes wrong here is the asker's error, and reaches this rank with its report.
void NetworkShare::answer(int peer, std::uint64_t window) {
  Network& network = comm_.network();
  Note note{Note::Kind::refusal, window};
  try {
    const auto memory = comm_.windows().with_serial(window);
    if (!memory) throw InvalidArgument("It was closed there before its first use over the network.");
    const std::string key = network.region_of(*memory)->key();
    note = {Note::Kind::grant,  window, reinterpret_cast<std::uintptr_t>(memory->local()), network.medium(),
            worker().address(), key};
    if (peer != comm_.rank()) network.exposures()->lend(window, peer);
  } catch (const Error& error) {
    note.text = error.what();
  }
  network.tell(peer, note);
}

Link& NetworkShare::link_to(int peer) {
  if (const auto found = links_.find(peer); found != links_.end()) return found->second;
  comm_.network().require("A transfer", peer);
  return links_.try_emplace(peer, comm_, worker(), peer).first->second;
}

Worker& NetworkShare::worker() {
  comm_.network().open();
  return *worker_;
}

bool NetworkShare::advance_links() {
  bool completed = false;
  for (auto peer = active_.begin(); peer != active_.end();) {
    Link& link = links_.at(*peer);
    if (const Completions done = link.advance(); done.requests != 0) {
      comm_.network().report(*peer, done);
      pending_ -= done.requests;
      completed = true;
    }
    peer = link.is_empty() ? active_.erase(peer) : std::next(peer);
  }
  return completed;
}

// The worker goes on, so that no peer's flush waits for this rank in vain.
void NetworkShare::drop_everything() {
  for (const int peer : active_) links_.erase(peer);
  active_.clear();
  comm_.network().write_off(std::exchange(pending_, 0));
}

std::optional<PollingThread::Work::Rest> NetworkShare::prepare_to_rest() noexcept {
  const std::optional<int> descriptor = has_worker_ ? worker_->arm() : -1;
  if (!descriptor || has_mail_) return std::nullopt;
  return Rest{!active_.empty(), *descriptor};
}

void NetworkShare::close() noexcept {
  links_.clear();
  has_worker_ = false;
  worker_.reset();
}

}  // namespace warpwire::detail
