// Trains the model that export.py wrote, in one launch. After each step the program sends its loss
// here, and gets the next learning rate back.

#include <filesystem>
#include <iostream>
#include <vector>

#include "yonder/client.h"
#include "yonder/npy.h"

namespace {

constexpr int kSteps = 100;

// Takes the number of steps so far and the last loss. A rate of 0 ends the training.
absl::StatusOr<std::vector<yonder::Tensor>> Schedule(const std::vector<yonder::Tensor>& inputs) {
  YONDER_ASSIGN_OR_RETURN(const int32_t step, inputs[0].Value<int32_t>());
  YONDER_ASSIGN_OR_RETURN(const float loss, inputs[1].Value<float>());
  if (step % 20 == 0) std::cout << "step " << step << " loss " << loss << "\n";
  return std::vector{yonder::Scalar(0.1f * static_cast<float>(kSteps - step) / kSteps)};
}

absl::Status Train(const std::filesystem::path& folder) {
  YONDER_ASSIGN_OR_RETURN(const auto client, yonder::Client::Connect());
  YONDER_ASSIGN_OR_RETURN(
      const yonder::Cluster train,
      client.Register(yonder::Program::FromTensorFlowFile(folder / "model.pb", "train")));
  const yonder::Stream stream = client.NewStream();

  std::vector<yonder::Argument> arguments;
  for (const std::string name : {"x", "y", "rate"}) {
    YONDER_ASSIGN_OR_RETURN(yonder::Tensor value, yonder::ReadNpy(folder / (name + ".npy")));
    arguments.emplace_back(std::move(value));
  }
  for (const std::string name : {"hidden", "bias", "output"}) {
    YONDER_ASSIGN_OR_RETURN(yonder::Tensor value,
                            yonder::ReadNpy(folder / "variables" / (name + ".npy")));
    const yonder::Variable variable{name, "regression"};
    stream.Assign(variable, stream.Upload(std::move(value)));
    arguments.emplace_back(variable);
  }

  yonder::HostChannels host;
  host.OnHostCompute("schedule", /*inputs=*/2, /*outputs=*/1, Schedule);
  YONDER_RETURN_IF_ERROR(stream.Launch(train, arguments, host).Done().Await().status());

  // The weights stay on the device, where a single op can look at them.
  const yonder::Launch norm = stream.Op("L2Loss", {stream.Read({"hidden", "regression"})});
  YONDER_ASSIGN_OR_RETURN(const yonder::Tensor value, norm[0].Download().Await());
  std::cout << "L2 loss of the hidden weights: " << value << "\n";
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: tensorflow_train FOLDER\n";
    return 2;
  }
  const absl::Status status = Train(argv[1]);
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
