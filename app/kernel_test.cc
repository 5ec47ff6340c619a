// Written by `opulate kernel`. Link it with the kernels and MindSpore Lite, and run it on vectors/*.ms.
// Each model is one node, and NAME.ms.bin has its inputs and then its outputs.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>

#include "include/api/context.h"
#include "include/api/model.h"

using namespace mindspore;

static bool Agrees(const MSTensor &output, const std::vector<char> &expected) {
  const void *data = output.Data().get();
  if (output.DataType() != DataType::kNumberTypeFloat32) return std::equal(expected.begin(), expected.end(), static_cast<const char *>(data));
  const float *found = static_cast<const float *>(data), *wanted = reinterpret_cast<const float *>(expected.data());
  const float *end = wanted + expected.size() / sizeof(float);
  float peak = 1e-3f;
  for (const float *x = wanted; x < end; x++) peak = std::isfinite(*x) ? std::max(peak, std::abs(*x)) : peak;
  return std::equal(wanted, end, found, [&](float a, float b) {
    return a == b || std::abs(a - b) <= 1e-3f * peak || (std::isnan(a) && std::isnan(b));
  });
}

static const char *Problem(const std::string &path) {
  auto context = std::make_shared<Context>();
  context->MutableDeviceInfo().push_back(std::make_shared<CPUDeviceInfo>());
  Model model;
  if (model.Build(path, kMindIR_Lite, context) != kSuccess) return "it does not load";
  std::ifstream file(path + ".bin", std::ios::binary);
  std::vector<MSTensor> inputs = model.GetInputs(), outputs;
  for (auto &x : inputs) file.read(static_cast<char *>(x.MutableData()), x.DataSize());
  if (!file) return "its vectors are missing";
  if (model.Predict(inputs, &outputs) != kSuccess) return "it does not run";
  for (auto &y : outputs) {
    std::vector<char> expected(y.DataSize());
    if (!file.read(expected.data(), expected.size()) || !Agrees(y, expected)) return "an output differs";
  }
  return file.peek() == EOF ? nullptr : "an output is too small";
}

int main(int count, char **paths) {
  bool has_failed = count < 2;
  for (int i = 1; i < count; i++) {
    const char *problem = Problem(paths[i]);
    std::printf("%s: %s\n", paths[i], problem ? problem : "passed");
    has_failed |= problem != nullptr;
  }
  return has_failed;
}
