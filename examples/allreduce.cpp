// Averages two gradients over the ranks. The small, urgent one overtakes the large one.
//
//   mpirun -n 2 --bind-to none build/bin/example-allreduce
#include <cstdio>
#include <gradwire/gradwire.hpp>
#include <vector>

int main() try {
  gradwire::Runtime runtime;

  const auto mine = static_cast<float>(runtime.rank());
  std::vector<float> weights(1 << 22, mine);
  std::vector<float> bias(16, 2 * mine);

  const auto average_in_place = [&](const char* name, std::vector<float>& values, int priority) {
    const gradwire::TensorView tensor = gradwire::view(values);
    return runtime.allreduce_async(
        tensor,
        {.name = name, .priority = priority, .out = tensor, .op = gradwire::ReduceOp::kAverage});
  };
  const gradwire::Handle large = average_in_place("weights", weights, -1);
  const gradwire::Handle urgent = average_in_place("bias", bias, 0);
  urgent.wait();
  large.wait();

  if (runtime.rank() == 0) {
    std::printf("%d ranks: weights average %g, bias %g\n", runtime.size(), weights.back(),
                bias.back());
  }
} catch (const gradwire::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
