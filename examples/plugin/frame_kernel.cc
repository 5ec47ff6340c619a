// Custom:Frame for MindSpore Lite: the skeleton from `opulate kernel`, filled in.
#include "kernel.h"

namespace {

using mindspore::MSTensor;

struct FrameOp {
  int64_t length{};
  int64_t hop{};

  bool Decode(const opulate::Attributes &attributes) {
    if (!attributes.Text("length", &length, true)) return false;
    hop = length;
    return attributes.Text("hop", &hop, false) && length > 0 && hop > 0;
  }

  bool Infer(const std::vector<MSTensor> &inputs, std::vector<MSTensor> &outputs) const {
    std::vector<int64_t> shape = inputs[0].Shape();
    if (shape.empty() || shape.back() < length) return false;
    shape.back() = (shape.back() - length) / hop + 1;
    shape.push_back(length);
    outputs[0].SetShape(shape);
    outputs[0].SetDataType(inputs[0].DataType());
    return true;
  }

  bool Compute(const std::vector<MSTensor> &inputs, std::vector<MSTensor> &outputs) const {
    const float *signal = static_cast<const float *>(inputs[0].Data().get());
    float *frames = static_cast<float *>(outputs[0].MutableData());
    int64_t samples = inputs[0].Shape().back();
    for (int64_t row = 0; row < inputs[0].ElementNum(); row += samples) {
      for (int64_t start = 0; start + length <= samples; start += hop) {
        frames = std::copy_n(signal + row + start, length, frames);
      }
    }
    return true;
  }
};

// The numbers are the types of the first input, as in mindspore::DataType.
const opulate::Registration<FrameOp> registration("Frame", {43});

}  // namespace
