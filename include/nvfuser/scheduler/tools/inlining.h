#pragma once

#include "aten/string_abi.h"
#include "schedule/inlining.h"
#include "schedule/propagation.h"
