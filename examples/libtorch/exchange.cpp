// Reads a file that ivalue.save(..., format="libtorch") wrote, and writes one for ivalue.load.
//
//   exchange IN OUT
//
// IN holds {"weights": {"weight": Tensor, "bias": Tensor}, "input": Tensor, "sizes": List[int]}.
// OUT gets {"output": Tensor, "elements": int}. docs/saving.md has the command that builds this.

#include <torch/csrc/jit/serialization/pickle.h>

#include <ATen/ops/linear.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: exchange IN OUT\n";
    return 2;
  }
  std::ifstream in(argv[1], std::ios::binary);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(in), {});
  const auto job = torch::jit::pickle_load(bytes).toGenericDict();

  // These casts check the types that the file records, and throw on an untyped container.
  const auto weights = job.at("weights").to<c10::Dict<std::string, at::Tensor>>();
  const c10::List<int64_t> sizes = job.at("sizes").toIntList();
  for (const auto& entry : job) {
    std::cout << entry.key().toStringRef() << ": " << entry.value().type()->annotation_str() << "\n";
  }

  int64_t elements = 1;
  for (const int64_t size : sizes) {
    elements *= size;
  }
  c10::impl::GenericDict result(c10::StringType::get(), c10::AnyType::get());
  result.insert(
      "output", at::linear(job.at("input").toTensor(), weights.at("weight"), weights.at("bias")));
  result.insert("elements", elements);

  const std::vector<char> saved = torch::jit::pickle_save(result);
  std::ofstream out(argv[2], std::ios::binary);
  out.write(saved.data(), static_cast<std::streamsize>(saved.size()));
  out.close();
  return out ? 0 : 1;
}
