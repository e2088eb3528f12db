#pragma once

#include "ops/alias.h"
#include "ops/arith.h"
#include "ops/factories.h"
#include "ops/indexing.h"
#include "ops/normalization.h"
#include "ops/products.h"
#include "ops/quantization.h"
#include "ops/random.h"
#include "ops/tensor_view_builder.h"
