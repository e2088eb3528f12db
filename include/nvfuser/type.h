#pragma once

#include "aten/string_abi.h"
#include "ir/type.h"

// Defining and scheduling a fusion needs no torch.
#if __has_include(<c10/core/ScalarType.h>)
#include "aten/data_types.h"
#endif
