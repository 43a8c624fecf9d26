// Exports XLA's FFI handlers, which native.py calls, and what this CPU can run, which library.py asks.

#include <string_view>

#ifdef WITH_X86
#include <cpuid.h>
#endif

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace jblend {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Bytes = ffi::Buffer<ffi::S8>;
using Unsigned = ffi::Buffer<ffi::U8>;
using Out = ffi::ResultBuffer<ffi::F32>;

// Returns the kernels of the named instruction set, or null if it was not built or this CPU lacks it.
const Kernels* find(std::string_view name) {
#ifdef WITH_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // which implies F16C
  if (name == "avx512" && has_avx2 && __builtin_cpu_supports("avx512f")) return &avx512;
  if (name == "avx2" && has_avx2) return &avx2;
#endif
  return name == "portable" ? &portable : nullptr;
}

// Runs one kernel of the named instruction set, and turns a failure into XLA's error.
template <class Arguments>
ffi::Error run(std::string_view name, bool (*Kernels::*kernel)(const Arguments&), const Arguments& arguments) {
  const Kernels* kernels = find(name);
  if (!kernels) return ffi::Error::InvalidArgument("this CPU cannot run the kernels for " + std::string(name));
  if (!(kernels->*kernel)(arguments)) return ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory");
  return ffi::Error::Success();
}

// Fills in the type of a weight that is not quantized.
template <class Arguments>
ffi::Error describe_weight(Arguments& arguments, ffi::AnyBuffer weight) {
  switch (weight.element_type()) {
    case ffi::F32: arguments.type = WeightType::kFloat32; break;
    case ffi::BF16: arguments.type = WeightType::kBfloat16; break;
    case ffi::F16: arguments.type = WeightType::kFloat16; break;
    default: return ffi::Error::InvalidArgument("weights must be float32, bfloat16 or float16");
  }
  return ffi::Error::Success();
}

// Fills in the type and the scales of a weight, which is quantized if it has any. The codes tell its kind.
template <class Arguments>
ffi::Error describe_weight(Arguments& arguments, ffi::AnyBuffer weight, Floats scales, Unsigned zeros) {
  if (!scales.element_count()) return describe_weight(arguments, weight);
  const int64_t inputs = arguments.inputs, row_bytes = weight.dimensions().back(), groups = scales.dimensions().back();
  const bool is_signed = weight.element_type() == ffi::S8, is_unsigned = weight.element_type() == ffi::U8;
  const bool is_int4 = is_unsigned && 2 * row_bytes == inputs && inputs % 32 == 0;
  const bool codes_fit = is_int4 || ((is_signed || is_unsigned) && row_bytes == inputs);
  const bool scales_fit = scales.element_count() * row_bytes == weight.element_count() * groups && inputs % groups == 0;
  const bool zeros_fit = !zeros.element_count() || zeros.element_count() == scales.element_count();
  if (!inputs || !codes_fit || !scales_fit || !zeros_fit) {
    return ffi::Error::InvalidArgument("a quantized weight's codes and scales do not fit each other or the rows");
  }
  arguments.type = is_int4 ? WeightType::kInt4 : is_signed ? WeightType::kInt8 : WeightType::kFloat8;
  const uint8_t* zero_points = zeros.element_count() ? zeros.typed_data() : nullptr;
  arguments.scales = {scales.typed_data(), zero_points, groups, inputs / groups};
  return ffi::Error::Success();
}

// Runs a kernel that reads a weight, which is given as to `describe_weight`.
template <class Arguments, class... Buffers>
ffi::Error run_with_weight(std::string_view name, bool (*Kernels::*kernel)(const Arguments&), Arguments arguments,
                           Buffers... weight) {
  const ffi::Error error = describe_weight(arguments, weight...);
  return error.failure() ? error : run(name, kernel, arguments);
}

// Handles jblend_product.
ffi::Error product(std::string_view name, Floats x, ffi::AnyBuffer weight, bool gated, Out out) {
  const Product p{x.typed_data(), weight.untyped_data(), out->typed_data(), {},
                  x.dimensions()[0], x.dimensions()[1], out->dimensions()[1], gated};
  return run_with_weight(name, &Kernels::product, p, weight);
}

// Handles jblend_product_gradient.
ffi::Error product_gradient(std::string_view name, Floats gradient, ffi::AnyBuffer weight, Out out) {
  const ProductGradient p{gradient.typed_data(), weight.untyped_data(), out->typed_data(), {},
                          out->dimensions()[0], out->dimensions()[1], gradient.dimensions()[1]};
  return run_with_weight(name, &Kernels::product_gradient, p, weight);
}

// Handles jblend_quantized_product.
ffi::Error quantized_product(std::string_view name, Floats x, ffi::AnyBuffer codes, Floats scales, Unsigned zeros,
                             bool gated, Out out) {
  const Product p{x.typed_data(), codes.untyped_data(), out->typed_data(), {},
                  x.dimensions()[0], x.dimensions()[1], out->dimensions()[1], gated};
  return run_with_weight(name, &Kernels::product, p, codes, scales, zeros);
}

// Handles jblend_quantized_product_gradient.
ffi::Error quantized_product_gradient(std::string_view name, Floats gradient, ffi::AnyBuffer codes, Floats scales,
                                      Unsigned zeros, Out out) {
  const ProductGradient p{gradient.typed_data(), codes.untyped_data(), out->typed_data(), {},
                          out->dimensions()[0], out->dimensions()[1], gradient.dimensions()[1]};
  return run_with_weight(name, &Kernels::product_gradient, p, codes, scales, zeros);
}

// Handles jblend_experts.
ffi::Error experts(std::string_view name, Floats x, ffi::AnyBuffer gate_up, Floats gate_up_scales,
                   Unsigned gate_up_zeros, ffi::AnyBuffer down, Floats down_scales, Unsigned down_zeros, Ints chosen,
                   Floats shares, Out out) {
  const int64_t hidden = x.dimensions()[1], count = down.dimensions()[0] / hidden;
  const int64_t intermediate = gate_up.dimensions()[0] / count / 2;
  Experts e{x.typed_data(), chosen.typed_data(), shares.typed_data(),
            {nullptr, gate_up.untyped_data(), nullptr, {}, 0, hidden, 0, false},
            {nullptr, down.untyped_data(), nullptr, {}, 0, intermediate, 0, false},
            out->typed_data(), x.dimensions()[0], chosen.dimensions()[1], count, hidden, intermediate};
  ffi::Error error = describe_weight(e.gate_up, gate_up, gate_up_scales, gate_up_zeros);
  if (error.success()) error = describe_weight(e.down, down, down_scales, down_zeros);
  return error.failure() ? error : run(name, &Kernels::experts, e);
}

// Gathers the buffers and sizes that all attention kernels take.
PagedQueries paged(Floats queries, Floats keys, Ints layers, Ints tables, Ints tiles, Ints live, Ints visible) {
  const auto shape = queries.dimensions(), pool = keys.dimensions(), table = tables.dimensions();
  return {queries.typed_data(), keys.typed_data(), layers.typed_data(), tables.typed_data(), tiles.typed_data(),
          visible.typed_data(), shape[0], shape[2], shape[3], shape[1] * shape[3], shape[4], pool[0], pool[2], pool[3],
          table[0], table[1], *live.typed_data()};
}

// Handles jblend_attention. An empty `values` or `hidden` (the probe mask) stands for none.
ffi::Error attention(std::string_view name, Floats queries, Floats keys, Ints layers, Ints tables, Ints tiles,
                     Ints live, Ints visible, Floats values, Bytes hidden, Out out) {
  const Attention a{paged(queries, keys, layers, tables, tiles, live, visible),
                    values.element_count() ? values.typed_data() : nullptr,
                    hidden.element_count() ? hidden.typed_data() : nullptr, out->typed_data()};
  return run(name, &Kernels::attention, a);
}

// Handles jblend_received.
ffi::Error received(std::string_view name, Floats queries, Floats keys, Ints layers, Ints tables, Ints tiles, Ints live,
                    Ints visible, Floats shifts, bool peak, Out out) {
  const Received r{paged(queries, keys, layers, tables, tiles, live, visible), shifts.typed_data(), peak,
                   out->typed_data()};
  return run(name, &Kernels::received, r);
}

// Handles jblend_attention_gradient.
ffi::Error attention_gradient(std::string_view name, Floats queries, Floats keys, Ints layers, Ints tables, Ints tiles,
                              Ints live, Ints visible, Floats values, Floats gradient, Out of_queries, Out of_keys,
                              Out of_values) {
  const AttentionGradient a{paged(queries, keys, layers, tables, tiles, live, visible),
                            values.typed_data(), gradient.typed_data(),
                            of_queries->typed_data(), of_keys->typed_data(), of_values->typed_data()};
  return run(name, &Kernels::attention_gradient, a);
}

// Starts a handler's signature with the attribute that they all take.
auto bind() { return ffi::Ffi::Bind().Attr<std::string_view>("instruction_set"); }

// Starts a handler's signature with rows, and a weight's codes, scales and zeros.
auto bind_quantized() { return bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Unsigned>(); }

// Starts a handler's signature with the arguments of `paged`.
auto bind_paged() {
  return bind().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jblend_product, product,
                              bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Attr<bool>("gated").Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jblend_quantized_product, quantized_product,
                              bind_quantized().Attr<bool>("gated").Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jblend_quantized_product_gradient, quantized_product_gradient,
                              bind_quantized().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jblend_attention, attention, bind_paged().Arg<Floats>().Arg<Bytes>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jblend_received, received, bind_paged().Arg<Floats>().Attr<bool>("peak").Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jblend_product_gradient, product_gradient,
                              bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jblend_attention_gradient, attention_gradient,
                              bind_paged().Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jblend_experts, experts,
    bind_quantized().Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Unsigned>().Arg<Ints>().Arg<Floats>().Ret<Floats>());
#pragma GCC visibility pop

// Returns the rows of a full tile, or 0 if the instruction set cannot run here.
EXPORT int jblend_tile_rows(const char* instruction_set) {
  const Kernels* kernels = find(instruction_set);
  return kernels ? kernels->tile_rows : 0;
}

// Returns whether this CPU has AVX-512's bfloat16 instructions, which XLA uses and these kernels do not.
EXPORT int jblend_has_bfloat16_instructions() {
#ifdef WITH_X86
  unsigned eax, ebx, ecx, edx;
  if (find("avx512") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx)) return eax >> 5 & 1;
#endif
  return 0;
}

}  // namespace jblend
