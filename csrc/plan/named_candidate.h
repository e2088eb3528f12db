#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace nvfuser {

/// A candidate's name leaves out what follows from the sizes, so that it serves other sizes too. Where no candidate has
/// the name, the result is the first, which is the planner's own choice.
template <class Candidate>
Candidate named_candidate(const std::vector<Candidate>& candidates, const std::string& name) {
  const auto found = name.empty() ? candidates.end() : std::ranges::find(candidates, name, &Candidate::name);
  return found == candidates.end() ? candidates.at(0) : *found;
}

}  // namespace nvfuser
