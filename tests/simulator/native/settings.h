// The machine that is simulated. Each process reads it from its environment.
#pragma once

#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

inline std::string setting(const char *name, const char *otherwise) {
  const char *value = std::getenv(name);
  return value ? value : otherwise;
}

// As for CUDA_VISIBLE_DEVICES, the list ends before the first entry that is no GPU's number.
inline std::vector<int> gpu_numbers(const std::string &list) {
  const int count = std::stoi(setting("SIMULATED_GPUS", "1"));
  std::istringstream entries(list);
  std::vector<int> numbers;
  for (int number; entries >> number && 0 <= number && number < count; entries.ignore())
    numbers.push_back(number);
  return numbers;
}

// For each device of this process, its number in the machine.
inline const std::vector<int> &visible_gpus() {
  static const auto gpus = gpu_numbers(setting("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7"));
  return gpus;
}

inline thread_local int current_device = 0;

inline int current_gpu() { return visible_gpus().at(current_device); }
