// What an int8 weight's values say about the kernels whose 8-bit multiply could saturate.
#pragma once

#include "kernels/job.h"

namespace im2col {

WeightSurvey survey_weights(const Problem& problem);

}  // namespace im2col
