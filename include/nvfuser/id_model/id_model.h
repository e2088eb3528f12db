#pragma once

#include "aten/string_abi.h"
#include "schedule/id_model.h"
