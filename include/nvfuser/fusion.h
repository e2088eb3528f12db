#pragma once

#include "aten/string_abi.h"
#include "ir/fusion.h"
#include "ir/fusion_guard.h"
#include "ops/tensor_view_builder.h"
