// The kernels of one instruction set. CMakeLists.txt compiles this file once for each, and names it INSTRUCTION_SET.

#include "attention.h"
#include "product.h"
#include "received.h"

const jblend::Kernels jblend::INSTRUCTION_SET = {kTileRows, product, attention, received};
