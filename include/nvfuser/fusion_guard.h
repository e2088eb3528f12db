#pragma once

#include "aten/string_abi.h"
#include "ir/fusion_guard.h"
