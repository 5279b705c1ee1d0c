#include "support/fallback.h"

namespace verglas::test {
namespace {

std::vector<std::string>& allowed_reasons() {
  static const testing::TestInfo* owner = nullptr;
  static std::vector<std::string> reasons;
  if (const testing::TestInfo* test = testing::UnitTest::GetInstance()->current_test_info(); test != owner) {
    owner = test;
    reasons.clear();
  }
  return reasons;
}

// The reason of the engine's last offer, which is its shortest chain.
std::string reason_of(std::string_view engine, const Step& step) {
  std::string last = concat("no kernel for ", step.ops.front());
  for (const std::string& reason : step.declined) {
    if (reason.starts_with(concat(engine, "/"))) last = reason;
  }
  return last;
}

}  // namespace

void allow_fallback(std::initializer_list<std::string_view> reasons) {
  allowed_reasons().insert(allowed_reasons().end(), reasons.begin(), reasons.end());
}

void expect_no_other_fallback(const Target& target, const Plan& plan) {
  if (!target.is("hopper")) return;
  for (const Step& step : plan.steps()) {
    if (target.is(step.engine)) continue;
    const std::string reason = reason_of("hopper", step);
    const auto is_part = [&](const std::string& allowed) { return reason.find(allowed) != std::string::npos; };
    EXPECT_TRUE(std::ranges::any_of(allowed_reasons(), is_part)) << "unexpected fallback: " << reason;
  }
}

}  // namespace verglas::test
