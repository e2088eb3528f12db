#pragma once

#include "aten/arguments.h"
#include "scheduler/tools/inlining.h"
#include "upstream/all_schedulers.h"
#include "upstream/matmul_params.h"
