#include "proxy/link.hpp"

#include <fmt/format.h>

#include "proxy/request_checks.hpp"
#include "proxy/ring_reader.hpp"

namespace warpwire::detail {
namespace {

// A peer that closes or dies breaks the connection about when its control connection ends, which is no error.
constexpr double kGraceSeconds = 1;

}  // namespace

void Link::add(const Request& request, std::uint64_t end) {
  last_added_ = Clock::now();
  if (is_empty()) last_sign_of_life_ = last_added_;
  const std::size_t before = waiting_.size();
  if (request.verb == Verb::put_value) {
    const auto window = window_holding(comm_, request.remote, request.bytes);
    waiting_.push_back({Verb::put_value, window->serial, request.remote.offset, request.bytes, request.value});
  } else if ((request.verb == Verb::put || request.verb == Verb::get) && request.bytes != 0) {
    add_transfer(request);
  } else if (request.remote_slot == kNoSlot) {
    waiting_.emplace_back();
  }
  if (request.remote_slot != kNoSlot) {
    const bool local = comm_.membership().share_node(peer_, comm_.rank());
    const std::size_t word = ControlLayout{static_cast<std::size_t>(comm_.size())}.signal(
        comm_.rank(), request.remote_slot, local ? ControlLayout::kLoopedBack : ControlLayout::kStored);
    const std::uint64_t total = totals_[request.remote_slot] += request.verb == Verb::signal ? request.value : 1;
    waiting_.push_back({Verb::put_value, comm_.control().serial, word, sizeof total, total});
  }
  Step& last = waiting_.back();
  last.queue = request.queue;
  last.local_slot = request.local_slot;
  last.end = end;
  ++last.requests;
  deferred_ = request.deferred ? deferred_ + waiting_.size() - before : 0;
}

void Link::add_transfer(const Request& request) {
  const auto remote = window_holding(comm_, request.remote, request.bytes);
  const auto local = window_holding(comm_, request.local, request.bytes);
  Step step{.verb = request.verb,
            .window = remote->serial,
            .offset = request.remote.offset,
            .bytes = request.bytes,
            .region = comm_.network().region_of(*local),
            .local = local->local() + request.local.offset};
  Step* last = deferred_ != 0 ? &waiting_.back() : nullptr;
  if (last != nullptr && last->verb == step.verb && last->queue == request.queue && last->local_slot == kNoSlot &&
      last->window == step.window && last->offset + last->bytes == step.offset && last->region == step.region &&
      last->local + last->bytes == step.local) {
    last->bytes += step.bytes;
  } else {
    waiting_.push_back(std::move(step));
  }
}

void Link::hear(const Note& answer) {
  last_sign_of_life_ = Clock::now();
  const auto found = windows_.find(answer.window);
  if (found == windows_.end()) return;
  if (answer.kind == Note::Kind::refusal) {
    found->second.refusal = answer.text;
    return;
  }
  if (const std::string& own = comm_.network().medium(); answer.medium != own) {
    throw InvalidArgument(
        fmt::format("The ranks disagree: rank {} uses {}, and rank {} uses {}. See to their `devices`.", comm_.rank(),
                    own, peer_, answer.medium));
  }
  if (!endpoint_) endpoint_ = worker_.connect(answer.worker);
  found->second = {endpoint_->open(answer.text), answer.base, {}};
}

Completions Link::advance() {
  Completions done;
  if (flushing_ != 0 && endpoint_->flush_has_ended()) complete(std::exchange(flushing_, 0), done);
  if (comm_.network().is_gone(peer_)) {
    give_up_on_gone_peer(done);
    return done;
  }
  if (deferred_ != 0 && Clock::now() - last_added_ > kSettleAfter) deferred_ = 0;
  while (waiting_.size() > deferred_ && start(waiting_.front())) waiting_.pop_front();
  if (!endpoint_) {
    complete(started_.size(), done);
  } else if (flushing_ == 0 && !started_.empty()) {
    flushing_ = started_.size();
    endpoint_->begin_flush();
  }
  if (!is_empty()) check_health();
  return done;
}

bool Link::start(const Step& step) {
  if (step.verb == Verb::commit) {
    started_.push_back(step);
    return true;
  }
  const PeerWindow* window = window_of(step);
  if (window == nullptr) return false;
  const std::uint64_t remote = window->base + step.offset;
  if (step.verb == Verb::put_value) {
    if (remote % step.bytes != 0) {
      throw InvalidArgument(fmt::format(
          "put_value on rank {}: a value of {} bytes needs a range of that alignment, not {} bytes at offset {}.",
          comm_.rank(), step.bytes, step.bytes, step.offset));
    }
    if (gets_ != 0 || (endpoint_->fence_needs_flush() && !started_.empty())) return false;
    endpoint_->fence();
    // Little-endian, so a value of 4 bytes is the start of its word.
    endpoint_->store(&started_.emplace_back(step).value, *window->region, remote, step.bytes);
  } else {
    const Endpoint::Transfer transfer{*step.region, step.local, *window->region, remote, step.bytes};
    step.verb == Verb::put ? endpoint_->put(transfer) : endpoint_->get(transfer);
    gets_ += step.verb == Verb::get ? 1 : 0;
    started_.push_back(step);
  }
  comm_.network().count(peer_, step.bytes);
  return true;
}

const Link::PeerWindow* Link::window_of(const Step& step) {
  const auto [entry, is_new] = windows_.try_emplace(step.window);
  if (is_new) comm_.network().ask(peer_, step.window);
  if (const auto& refusal = entry->second.refusal) {
    throw PeerError(fmt::format("Rank {} cannot reach a window of rank {}: {}", comm_.rank(), peer_, *refusal),
                    {peer_});
  }
  return entry->second.region ? &entry->second : nullptr;
}

void Link::complete(std::size_t steps, Completions& done) {
  if (steps != 0) last_sign_of_life_ = Clock::now();
  for (; steps != 0; --steps, started_.pop_front()) {
    const Step& step = started_.front();
    gets_ -= step.verb == Verb::get ? 1 : 0;
    if (step.requests != 0) done.ends[step.queue] = step.end;
    if (step.local_slot != kNoSlot) ++done.local_signals[step.local_slot];
    done.requests += step.requests;
  }
}

// As on the other paths, writing to a peer that has left is no error, since it may have had all that it needed.
void Link::give_up_on_gone_peer(Completions& done) {
  if (gets_ != 0 || std::ranges::count(waiting_, Verb::get, &Step::verb) != 0)
    throw PeerError(fmt::format("get on rank {}: rank {} closed or died.", comm_.rank(), peer_), {peer_});
  endpoint_.reset();
  windows_.clear();
  std::ranges::move(waiting_, std::back_inserter(started_));
  waiting_.clear();
  deferred_ = flushing_ = 0;
  complete(started_.size(), done);
}

void Link::check_health() {
  const auto trouble = endpoint_ ? endpoint_->trouble() : std::nullopt;
  if (trouble && !grace_) grace_.emplace(kGraceSeconds);
  const double patience = comm_.network().patience();
  const bool late = Clock::now() - last_sign_of_life_ > std::chrono::duration<double>(patience);
  if (!late && !(grace_ && grace_->passed())) return;
  throw PeerError(fmt::format("Rank {} cannot reach rank {} over {}: {}.", comm_.rank(), peer_, comm_.network().cards(),
                              trouble.value_or(fmt::format("it did not answer within {:.3g} s", patience))),
                  {peer_});
}

}  // namespace warpwire::detail
