/* Supplies the numbers of every operator that torch-npu implements.

Each gets a new kernel in torch's dispatcher. That calls the vendor's, which checks the arguments, allocates the results
and launches. If it launched anything, the same operator then runs on the CPU, in the same memory. A fused one runs as
its namesake in the namespace `stand_in`. This is C++ because the suite makes millions of small calls. */

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>

#include "limits.h"
#include "shortcuts.h"

extern "C" const char *drain(void);
extern "C" int note(const char *name);

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using c10::Stack;

constexpr std::string_view NAMESPACES[] = {"aten", "npu", "cann_ops_transformer"};
// They launch nothing of their own, and neither do views.
constexpr std::string_view UNTOUCHED[] = {
    "empty", "new_empty", "set_", "resize_", "is_", "record_stream", "contiguous", "clone", "_to_copy", "_pin"};
// Many CPUs are very slow at them in 16 bits.
constexpr std::string_view PRODUCTS[] = {"mm", "bmm", "addmm", "matmul", "linear"};

thread_local bool in_vendor;  // the operators that the vendor's code calls need no numbers of their own

/* The same bytes as a CPU tensor, which like a kernel's argument does not keep them alive. */
Tensor on_host(const Tensor &tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  constexpr int64_t FIRST_ADDRESS = 4096, ADDRESSES = 1LL << 56;
  static const c10::Storage all_memory(
      c10::Storage::use_byte_size_t(), ADDRESSES, c10::DataPtr(reinterpret_cast<void *>(FIRST_ADDRESS), c10::kCPU));
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(all_memory), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  int64_t offset = std::max<int64_t>(reinterpret_cast<int64_t>(tensor.const_data_ptr()) - FIRST_ADDRESS, 0);
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), offset / tensor.itemsize());
  return view;
}

IValue on_host(const IValue &value) {
  if (value.isTensor()) return on_host(value.toTensor());
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList items(value.toList().elementType());
  for (const IValue &item : value.toListRef()) items.push_back(on_host(item));
  return items;
}

Stack on_host(c10::ArrayRef<IValue> values) {
  c10::InferenceMode without_autograd;
  Stack views;
  views.reserve(values.size());
  for (const IValue &value : values) views.push_back(on_host(value));
  return views;
}

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(OperatorHandle op, std::string_view space, std::string_view name)
      : op_(op), vendor_(op.getComputedKernelForDispatchKey(c10::DispatchKey::PrivateUse1)), name_(name),
        shortcut_(shortcuts::find(op.operator_name())), is_fused_(space != "aten"),
        is_product_(std::ranges::count(PRODUCTS, name)), writes_(op.schema().is_mutable()) {}

  void operator()(const OperatorHandle &, c10::DispatchKeySet keys, Stack *stack) const;

  /* Compute from these arguments, and store into these results. */
  void perform(Stack arguments, const Stack &targets) const {
    c10::InferenceMode without_autograd;
    Stack values = on_cpu(std::move(arguments));
    for (size_t at = 0; at < values.size(); at++) store(targets.at(at), values[at]);
  }

 private:
  Stack on_cpu(Stack stack) const {
    c10::InferenceMode without_autograd;
    if (is_fused_) {
      auto stand_in = c10::Dispatcher::singleton().findSchema({"stand_in::" + name_, op_.schema().overload_name()});
      TORCH_CHECK_NOT_IMPLEMENTED(stand_in, name_, " has no stand-in");
      stand_in->callBoxed(stack);
      return stack.back().toListRef().vec();
    }
    if (shortcut_ && shortcut_(stack)) return stack;
    for (IValue &argument : stack)
      if (is_product_ && argument.isTensor()) argument = argument.toTensor().to(c10::kFloat);
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return stack;
  }

  void store(const IValue &target, const IValue &value) const {
    if (target.isList()) {
      auto targets = target.toListRef(), values = value.toListRef();
      for (size_t at = 0; at < targets.size(); at++) store(targets[at], values.at(at));
    } else if (target.isTensor() && value.isTensor() && target.toTensor().defined() && value.toTensor().defined()) {
      const Tensor &to = target.toTensor(), &from = value.toTensor();
      TORCH_CHECK(to.sizes() == from.sizes(), name_, " gave ", to.sizes(), ", but ", from.sizes(), " on the CPU");
      if (to.const_data_ptr() != from.const_data_ptr()) to.copy_(from);
    }
  }

  /* The vendor's code waited for a value or a shape, and read one that was never computed. */
  IValue as_if_waited(const IValue &result, const IValue &value) const {
    if (result.isList()) {
      c10::impl::GenericList items = result.toList();
      for (size_t at = 0; at < items.size(); at++) items.set(at, as_if_waited(items.get(at), value.toListRef().at(at)));
      return items;
    }
    if (!result.isTensor()) return value;
    Tensor tensor = result.toTensor();
    if (tensor.sizes() != value.toTensor().sizes()) tensor = tensor.new_empty(value.toTensor().sizes());
    c10::InferenceMode without_autograd;
    store(on_host(tensor), value);
    return tensor;
  }

  OperatorHandle op_;
  c10::SafeKernelFunction vendor_;
  std::string name_;
  shortcuts::Shortcut shortcut_;
  bool is_fused_, is_product_, writes_;
};

/* Work that a graph holds. It owns no device memory, so it is kept for good. */
struct Work {
  const Kernel *kernel;
  Stack arguments, targets;
};

/* While this thread captures, it takes each piece of work in place of the CPU, and says whether a graph may. */
thread_local bool (*holder)(const Work *work, const char *launched);

void Kernel::operator()(const OperatorHandle &, c10::DispatchKeySet keys, Stack *stack) const {
  if (in_vendor) return vendor_.callBoxed(op_, keys, stack);
  const char *missed = drain();
  TORCH_CHECK(!std::strstr(missed, "aclnn"), "an operator that the simulator does not see launched ", missed);
  Stack arguments = torch::jit::last(*stack, op_.schema().arguments().size()).vec();
  limits::check(name_, arguments);
  std::string launched;
  {
    in_vendor = true;
    auto leave = c10::make_scope_exit([&] { in_vendor = false, launched = drain(); });
    vendor_.callBoxed(op_, keys, stack);
  }
  if (launched.empty()) return;
  if (limits::runs_on_ai_cpu(name_, arguments, *stack)) note(("aiCpu:" + name_).c_str()), drain();

  size_t count = op_.schema().returns().size();
  if (!writes_ && launched.find("aclrtSynchronize") != launched.npos) {
    Stack values = on_cpu(on_host(c10::ArrayRef(arguments)));
    for (size_t at = 0; at < count; at++) {
      IValue &result = torch::jit::peek(*stack, at, count);
      result = as_if_waited(result, values.at(at));
    }
    return;
  }
  Work work{this, on_host(c10::ArrayRef(arguments)), on_host(torch::jit::last(*stack, count))};
  if (!holder) return perform(std::move(work.arguments), work.targets);
  TORCH_CHECK(holder(new Work(std::move(work)), launched.c_str()), "a graph cannot hold ", launched);
}

void perform_held(const OperatorHandle &, Stack *stack) {
  auto *work = reinterpret_cast<const Work *>(torch::jit::pop(*stack).toInt());
  work->kernel->perform(work->arguments, work->targets);
}

void install(const c10::OperatorName &name, c10::DispatchKey key, c10::KernelFunction kernel) {
  new auto(c10::Dispatcher::singleton().registerImpl(name, key, std::move(kernel), std::nullopt, nullptr, "simulator"));
}

bool is_view(const OperatorHandle &op) {
  auto has_alias = [](const c10::Argument &argument) { return argument.alias_info() != nullptr; };
  bool only_aliases = !op.schema().is_mutable() && std::ranges::any_of(op.schema().arguments(), has_alias);
  return only_aliases || op.hasTag(at::Tag::inplace_view);
}

struct Quiet : c10::WarningHandler {  // torch remarks on the replaced kernels
  void process(const c10::Warning &) override {}
};

}  // namespace

extern "C" void hold_with(decltype(holder) function) { holder = function; }

extern "C" void start(void) {
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto &dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName &full : dispatcher.getRegistrationsForDispatchKey(c10::DispatchKey::PrivateUse1)) {
    std::string_view space = full.getNamespace().value_or(""), name = full.name;
    name.remove_prefix(space.size() + 2);
    auto op = dispatcher.findSchema(full);  // some of torch-npu's kernels belong to no operator
    if (!op || !std::ranges::count(NAMESPACES, space) || is_view(*op)) continue;
    if (std::ranges::any_of(UNTOUCHED, [&](auto prefix) { return name.starts_with(prefix); })) continue;
    auto kernel = c10::BoxedKernel::makeFromFunctor(std::make_unique<Kernel>(*op, space, name));
    install(full, c10::DispatchKey::PrivateUse1, c10::KernelFunction::makeFromBoxedKernel(std::move(kernel)));
  }
  auto replay = c10::KernelFunction::makeFromBoxedFunction<&perform_held>();
  install({"stand_in::perform", ""}, c10::DispatchKey::CompositeExplicitAutograd, std::move(replay));
}
