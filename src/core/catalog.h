// The engines' kernels, by the op at which their chains start.
#pragma once

#include <unordered_map>

#include "verglas/engine.h"

namespace verglas::detail {

struct Offer {
  const Engine* engine;
  const Kernel* kernel;
  /// "engine/kernel".
  std::string name;

  int length() const { return static_cast<int>(kernel->chain.size()); }
};

/// It borrows the engines.
class Catalog {
 public:
  explicit Catalog(std::span<const Engine> engines);

  std::span<const Engine> engines() const { return engines_; }
  /// Longer chains come first, and then earlier kernels.
  std::span<const Offer> starting_at(std::string_view op) const;

 private:
  std::span<const Engine> engines_;
  std::unordered_map<std::string_view, std::vector<Offer>> offers_;
};

}  // namespace verglas::detail
