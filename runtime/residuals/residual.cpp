#include "runtime/residuals/residual.hpp"

#include <algorithm>
#include <utility>

#include "collectives/device/residual.hpp"

namespace gradwire {
namespace {

bool is_being_read(const Residual::Values& values) {
  return values && values->owner.use_count() > 1;
}

}  // namespace

void Residual::begin_use(bool tentative) { use_ = tentative ? Use::kTentative : Use::kInPlace; }

Feedback Residual::feedback_for(const TensorView& gradient) {
  const gpu::Port& port = *port_;
  is_written_ = true;
  if (use_ == Use::kInPlace) {
    if (!is_being_read(committed_))
      return gpu::feedback_for(gradient, committed_, committed_, port);
    source_ = std::exchange(committed_, std::nullopt);
    return gpu::feedback_for(gradient, source_, committed_, port);
  }
  if (std::exchange(spare_is_, Spare::kTentative) == Spare::kTentative) {
    return gpu::feedback_for(gradient, spare_, spare_, port);
  }
  if (is_being_read(spare_)) spare_.reset();
  return gpu::feedback_for(gradient, committed_, spare_, port);
}

void Residual::end_use(bool failed) {
  // Only a fatal error ends an operation in mid-tensor, and what it wrote is then of no use.
  if (std::exchange(is_written_, false) && failed) {
    if (use_ == Use::kInPlace) committed_.reset();
    spare_is_ = Spare::kScrap;
  }
  use_ = Use::kNone;
  source_.reset();
  for (Change& change : std::exchange(noted_, {})) apply(std::move(change));
}

void Residual::apply(Change change) {
  if (use_ != Use::kNone) {
    // The first change leaves nothing tentative for a later commit or drop.
    if (noted_.empty() || change.kind == Change::kReplace) noted_.push_back(std::move(change));
  } else if (change.kind == Change::kReplace) {
    if (spare_is_ == Spare::kTentative) spare_is_ = Spare::kScrap;
    if (committed_at_ < change.moment) swap_in(change.moment);
    committed_ = std::move(change.values);
  } else if (spare_is_ == Spare::kTentative) {
    spare_is_ = Spare::kScrap;
    if (change.kind != Change::kCommit) return;
    if (change.weight != 1 && spare_) gpu::weigh_change(committed_, *spare_, change.weight, *port_);
    swap_in(change.moment);
  }
}

void Residual::swap_in(Moment now) {
  std::swap(committed_, spare_);
  spare_is_ = Spare::kPrevious;
  previous_at_ = std::exchange(committed_at_, now);
}

bool Residual::lags_behind(Moment moment) const {
  return std::ranges::any_of(noted_, [&](const Change& change) {
    return change.kind != Change::kDrop && change.moment <= moment;
  });
}

const Residual::Values* Residual::at(Moment moment) const {
  // Failing the very moment, one will do that differs only by a load which the asker did not make.
  for (const Moment latest : {moment, Moment{moment.joins, moment.commits, true}}) {
    if (committed_at_ <= latest) return &committed_;
    if (spare_is_ == Spare::kPrevious && previous_at_ <= latest) return &spare_;
  }
  return nullptr;
}

bool Residual::is_empty_before(Moment moment) const {
  return !committed_ && committed_at_ < moment && use_ == Use::kNone &&
         spare_is_ != Spare::kTentative;
}

}  // namespace gradwire
