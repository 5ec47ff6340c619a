// Written by `opulate kernel`: what registers an operator with MindSpore Lite, and reads its attributes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <locale>
#include <optional>
#include <sstream>

#include "include/api/kernel.h"
#include "include/registry/register_kernel.h"
#include "include/registry/register_kernel_interface.h"

namespace opulate {

class Attributes {
 public:
  explicit Attributes(const mindspore::schema::Primitive *primitive) {
    const auto *all = primitive->value_as_Custom()->attr();
    for (size_t i = 0; all && i < all->size(); i++) {
      const auto *data = all->Get(i)->data();
      if (all->Get(i)->name()) bytes_[all->Get(i)->name()->str()] = data ? std::string(data->begin(), data->end()) : "";
    }
  }

  // A number, a word, or a list of them with commas.
  template <class T>
  bool Text(const char *name, T *value, bool is_required) const {
    auto found = bytes_.find(name);
    return Told(name, found == bytes_.end() ? !is_required : Parse(found->second, value));
  }

  // Little-endian values, one after another.
  template <class T>
  bool Packed(const char *name, T *value, bool is_required) const {
    auto found = bytes_.find(name);
    return Told(name, found == bytes_.end() ? !is_required : Unpack(found->second, value));
  }

 private:
  static bool Told(const char *name, bool is_good) {
    if (!is_good) std::fprintf(stderr, "the attribute %s is missing or malformed\n", name);
    return is_good;
  }

  static bool Parse(const std::string &text, std::string *value) { return *value = text, true; }

  template <class T>
  static bool Parse(const std::string &text, T *value) {
    if constexpr (std::is_floating_point_v<T>) {
      if (text == "inf" || text == "-inf" || text == "nan") return *value = std::stod(text), true;
    }
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());  // in some languages a comma is the decimal mark
    return stream >> *value && stream.eof();
  }

  template <class T>
  static bool Parse(const std::string &text, std::vector<T> *values) {
    std::istringstream stream(text);
    values->clear();
    for (std::string part; std::getline(stream, part, ',');) {
      T value;
      if (!Parse(part, &value)) return false;
      values->push_back(value);
    }
    return true;
  }

  template <class T>
  static bool Parse(const std::string &text, std::optional<T> *value) { return Parse(text, &value->emplace()); }

  template <class T>
  static bool Unpack(const std::string &data, std::vector<T> *values) {
    values->resize(data.size() / sizeof(T));
    std::copy_n(data.data(), values->size() * sizeof(T), reinterpret_cast<char *>(values->data()));
    return data.size() % sizeof(T) == 0;
  }

  template <class T>
  static bool Unpack(const std::string &data, std::optional<T> *value) { return Unpack(data, &value->emplace()); }

  std::map<std::string, std::string> bytes_;
};

template <class Op>
class Registration {
  using Tensors = std::vector<mindspore::MSTensor>;
  using Primitive = mindspore::schema::Primitive;

  struct Shapes : mindspore::kernel::KernelInterface {
    mindspore::Status Infer(Tensors *inputs, Tensors *outputs, const Primitive *primitive) override {
      for (const auto &x : *inputs) {
        for (auto extent : x.Shape()) {
          if (extent < 0) return mindspore::kLiteInferInvalid;  // the runtime asks again when it runs
        }
      }
      Op op;
      return op.Decode(Attributes(primitive)) && op.Infer(*inputs, *outputs) ? mindspore::kSuccess : mindspore::kLiteError;
    }
  };

  struct Kernel : mindspore::kernel::Kernel {
    Kernel(const Tensors &inputs, const Tensors &outputs, const Primitive *primitive, const mindspore::Context *context)
        : mindspore::kernel::Kernel(inputs, outputs, primitive, context), is_decoded(op.Decode(Attributes(primitive))) {}

    int Prepare() override { return is_decoded ? 0 : -1; }
    int ReSize() override { return 0; }
    // An input's shape may be known only now.
    int Execute() override { return op.Infer(inputs_, outputs_) && op.Compute(inputs_, outputs_) ? 0 : -1; }

    Op op;
    bool is_decoded;
  };

 public:
  Registration(const std::string &type, std::initializer_list<int> data_types) {
    using namespace mindspore::registry;
    RegisterKernelInterface::CustomReg("opulate", type, [] { return std::make_shared<Shapes>(); });
    for (int data_type : data_types) {
      RegisterKernel::RegCustomKernel("CPU", "opulate", static_cast<mindspore::DataType>(data_type), type,
                                      [](auto &&...all) { return std::make_shared<Kernel>(all...); });
    }
  }
};

}  // namespace opulate
