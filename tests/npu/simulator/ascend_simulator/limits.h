/* Limits of CANN's ordinary operators, which torch-npu's host code does not check. The fused ones are in `stand_ins`. */

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <cstdlib>
#include <string_view>

namespace limits {

/* Only an A5's Cast takes FP8. */
inline void check(std::string_view name, const c10::Stack &arguments) {
  if (name != "copy_") return;
  c10::ScalarType to = arguments[0].toTensor().scalar_type(), from = arguments[1].toTensor().scalar_type();
  if (to == from || !(c10::isFloat8Type(to) || c10::isFloat8Type(from))) return;
  bool is_a5 = std::string_view(std::getenv("SIMULATED_SOC")).starts_with("Ascend950");
  TORCH_CHECK(is_a5, "this chip cannot cast ", from, " to ", to);
}

/* Whether an operator runs on the slow AI CPU: the AI cores have no search, no running maximum or minimum, no scan
of int64, and no sort of integers. */
inline bool runs_on_ai_cpu(std::string_view name, const c10::Stack &arguments, const c10::Stack &results) {
  if (name == "cumsum") return results.back().toTensor().scalar_type() == c10::kLong;
  if (name == "sort" || name == "argsort") return !arguments[0].toTensor().is_floating_point();
  return name == "searchsorted" || name == "_cummax_helper" || name == "_cummin_helper";
}

}  // namespace limits
