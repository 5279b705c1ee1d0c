#include "core/catalog.h"

namespace verglas::detail {

Catalog::Catalog(std::span<const Engine> engines) : engines_(engines) {
  for (const Engine& engine : engines) {
    for (const Kernel& kernel : engine.kernels) {
      if (!kernel.chain.empty())
        offers_[kernel.chain[0]].push_back({&engine, &kernel, engine.name + "/" + kernel.name});
    }
  }
  for (auto& [op, offers] : offers_) std::ranges::stable_sort(offers, std::greater{}, &Offer::length);
}

std::span<const Offer> Catalog::starting_at(std::string_view op) const {
  const auto found = offers_.find(op);
  return found != offers_.end() ? found->second : std::span<const Offer>();
}

}  // namespace verglas::detail
