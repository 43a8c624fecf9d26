// Defines the kernels of one instruction set. CMakeLists.txt compiles this once for each, and sets INSTRUCTION_SET.

#include "attention.h"
#include "attention_gradient.h"
#include "experts.h"
#include "product.h"
#include "product_gradient.h"
#include "received.h"

const jblend::Kernels jblend::INSTRUCTION_SET = {
    kTileRows, product, attention, received, product_gradient, attention_gradient, experts,
};
