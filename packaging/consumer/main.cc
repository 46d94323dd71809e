// A small user of the client library, built in each of the ways that docs/install.md describes. The
// daemon is the one at $YONDER_SERVER, or else the default.

#include <iostream>

#include "yonder/client.h"
#include "yonder/dlpack.h"
#include "yonder/monitor.h"
#include "yonder/npy.h"
#include "yonder/version.h"

namespace {

constexpr char kSquare[] = R"(
func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = stablehlo.multiply %x, %x : tensor<3xf32>
  return %y : tensor<3xf32>
})";

absl::Status Run() {
  YONDER_ASSIGN_OR_RETURN(auto monitor, yonder::Monitor::Connect());
  YONDER_ASSIGN_OR_RETURN(auto daemon, monitor.ListDevices());
  std::cout << "library " << yonder::kVersion << ", daemon " << daemon.version() << "\n";

  YONDER_ASSIGN_OR_RETURN(auto client, yonder::Client::Connect());
  YONDER_ASSIGN_OR_RETURN(auto square, client.Compile(yonder::Program::FromString(kSquare)));
  const yonder::Stream stream = client.NewStream();
  const yonder::Launch launch = stream.Launch(square, {yonder::Vector<float>({1, 2, 3})});
  YONDER_ASSIGN_OR_RETURN(auto squares, stream.Download(launch.results()[0]).Await());
  std::cout << squares << "\n";

  // The two ways to hand a tensor to other software.
  YONDER_RETURN_IF_ERROR(yonder::WriteNpy("squares.npy", squares));
  return yonder::ToDLPack(squares).status();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
