#pragma once

#include "aten/arguments.h"
#include "runtime/all_schedulers.h"
#include "scheduler/tools/inlining.h"
