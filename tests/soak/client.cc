// One of the soak's clients: `soak_client SEED PAUSE_SECONDS`. It does random rounds of work until
// SIGTERM, and prints each round's name once its results are checked. A wrong one aborts it.
#include "yonder/client.h"

#include <atomic>
#include <csignal>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <random>
#include <source_location>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "absl/time/clock.h"

namespace yonder {
namespace {

constexpr absl::Duration kPatience = absl::Minutes(2);
constexpr int kRoundsPerSession = 100;  // On average.
constexpr int kWidth = 64;

// x -> x * $0 + 1, in place if it may.
constexpr char kStep[] = R"(HloModule step, input_output_alias={ {}: (0, {}, may-alias) }
ENTRY main {
  x = u32[64] parameter(0)
  factor = u32[] constant($0)
  one = u32[] constant(1)
  factors = u32[64] broadcast(factor), dimensions={}
  ones = u32[64] broadcast(one), dimensions={}
  product = u32[64] multiply(x, factors)
  ROOT y = u32[64] add(product, ones)
})";

// Takes n values from channel 1, sends each running total on channel 2, and returns the last.
constexpr char kTotals[] = R"(
func.func @main(%n: tensor<i32>) -> tensor<i32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %start = stablehlo.create_token : !stablehlo.token
  %end:3 = stablehlo.while(%left = %n, %total = %zero, %token = %start)
      : tensor<i32>, tensor<i32>, !stablehlo.token
  cond {
    %more = stablehlo.compare GT, %left, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %term, %got = "stablehlo.recv"(%token) {
      channel_handle = #stablehlo.channel_handle<handle = 1, type = 3>, is_host_transfer = true
    } : (!stablehlo.token) -> (tensor<i32>, !stablehlo.token)
    %sum = stablehlo.add %total, %term : tensor<i32>
    %sent = "stablehlo.send"(%sum, %got) {
      channel_handle = #stablehlo.channel_handle<handle = 2, type = 2>, is_host_transfer = true
    } : (tensor<i32>, !stablehlo.token) -> !stablehlo.token
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.subtract %left, %one : tensor<i32>
    stablehlo.return %next, %sum, %sent : tensor<i32>, tensor<i32>, !stablehlo.token
  }
  return %end#1 : tensor<i32>
})";

// Never returns, given a positive number.
constexpr char kEndless[] = R"(
func.func @main(%start: tensor<f32>) -> tensor<f32> {
  %end = stablehlo.while(%x = %start) : tensor<f32>
  cond {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %more = stablehlo.compare GT, %x, %zero : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %root = stablehlo.sqrt %x : tensor<f32>
    stablehlo.return %root : tensor<f32>
  }
  return %end : tensor<f32>
})";

constexpr const char* kBadPrograms[] = {
    "no program at all, number $0",
    "func.func @main() -> tensor<$0xf32> { return %missing",
    "func.func @main() { func.call @main() : () -> ()\n return } // $0",
    R"(func.func @main() {
         stablehlo.custom_call @unknown$0() {has_side_effect = true} : () -> ()
         return
       })",
    "HloModule m\nENTRY e { ROOT x = s8[4000000000,4000000000,$0] iota(), iota_dimension=0 }",
};

std::atomic<bool> stopping = false;

template <typename T>
T Must(absl::StatusOr<T> outcome, std::source_location where = std::source_location::current()) {
  CHECK_OK(outcome.status()) << "at line " << where.line();
  return *std::move(outcome);
}

void Step(std::vector<uint32_t>& values, uint32_t factor) {
  for (uint32_t& value : values) value = value * factor + 1;
}

// A session, and a model of what it should hold.
class Visit {
 public:
  Visit(Client client, std::string name, std::mt19937& random)
      : random_(random), client_(std::move(client)), variable_{std::move(name)} {
    CHECK_OK(stream_.Assign(variable_, stream_.Upload(Vector(state_))).Await(kPatience));
  }

  ~Visit() { CHECK_OK(stream_.Delete(variable_).Await(kPatience)); }

  const char* Round() {
    const int roll = Below(200);
    if (roll < 50) return Chain();
    if (roll < 90) return Update();
    if (roll < 130) return Channels();
    if (roll < 160) return Transfer();
    if (roll < 175) return StopParked();
    if (roll < 187) return StopRunning();
    if (roll < 199) return BadProgram();
    return NewProgram();
  }

 private:
  static constexpr uint32_t kFactor = 31;

  int Below(int bound) { return static_cast<int>(random_() % bound); }

  std::vector<uint32_t> Numbers(size_t count) {
    std::vector<uint32_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), static_cast<uint32_t>(random_()));
    return numbers;
  }

  Executable Compile(std::string source) const {
    return Must(client_.Compile(Program::FromString(std::move(source)), {.timeout = kPatience}));
  }

  static void Expect(const Buffer& buffer, const Tensor& expected) {
    CHECK_EQ(Must(buffer.Download().Await(kPatience)), expected);
  }

  const char* Chain() {
    const Stream other = client_.NewStream();
    std::vector<uint32_t> values = Numbers(kWidth);
    Buffer buffer = stream_.Upload(Vector(values));
    for (int steps = Below(100); steps >= 0; --steps) {
      const Stream& stream = Below(4) == 0 ? other : stream_;
      buffer = stream.Launch(step_, {Below(2) == 0 ? Donate(buffer) : Argument(buffer)})[0];
      Step(values, kFactor);
    }
    Expect(buffer, Vector(values));
    return "launch chains";
  }

  // An update that was lost or repeated would show here for the rest of the session.
  const char* Update() {
    for (int steps = Below(20); steps >= 0; --steps) {
      stream_.Launch(step_, {variable_},
                     {.updates = {{variable_, 0}}, .update_in_place = Below(2) == 0});
      Step(state_, kFactor);
    }
    Expect(stream_.Read(variable_), Vector(state_));
    return "variable updates";
  }

  const char* Channels() {
    std::vector<int32_t> terms(1 + Below(10));
    for (int32_t& term : terms) term = Below(1000);
    std::vector<int32_t> totals;
    size_t asked = 0;
    HostChannels host;
    host.OnSend(1, [&](const HostRequest&) { return Scalar(terms.at(asked++)); });
    host.OnRecv(2, [&](const HostMessage& message) {
      totals.push_back(Must(message.value.Value<int32_t>()));
      return absl::OkStatus();
    });
    const Launch launch = stream_.Launch(totals_, {Scalar<int32_t>(std::ssize(terms))}, host);
    Must(launch.Done().Await(kPatience));
    std::partial_sum(terms.begin(), terms.end(), terms.begin());
    CHECK_EQ(Vector(totals), Vector(terms));
    Expect(launch[0], Scalar(terms.back()));
    return "host channel loops";
  }

  const char* Transfer() {
    const Tensor tensor = Vector(Numbers(Below(1 << Below(20))));
    Expect(client_.NewStream(1).Copy(stream_.Upload(tensor)), tensor);
    return "transfers";
  }

  const char* StopParked() {
    HostChannels host;
    host.ExpectPushes(1).OnRecv(2, [](const HostMessage&) { return absl::OkStatus(); });
    Stop(totals_, Scalar<int32_t>(1), {.host = host}, absl::Milliseconds(Below(500)));
    return "cancels of parked launches";
  }

  const char* StopRunning() {
    Stop(endless_, Scalar(2.0F), {}, absl::Milliseconds(Below(5)));
    return "cancels of endless loops";
  }

  // By a deadline, or by cancelling the launch or its stream.
  void Stop(const Executable& program, const Tensor& argument, LaunchOptions options,
            absl::Duration delay) {
    const int way = Below(3);
    if (way == 0) options.timeout = delay + absl::Milliseconds(1);
    const Stream stream = client_.NewStream();
    const Launch launch = stream.Launch(program, {argument}, options);
    absl::SleepFor(delay);
    if (way == 1) launch.Cancel();
    if (way == 2) stream.Cancel();
    const absl::Status status = launch.Done().Await(kPatience).status();
    CHECK(launch.Done().IsReady()) << "the launch did not stop";
    CHECK(way == 0 ? absl::IsDeadlineExceeded(status) : absl::IsCancelled(status)) << status;
  }

  const char* BadProgram() {
    const std::string source =
        absl::Substitute(kBadPrograms[Below(std::size(kBadPrograms))], 1 + Below(1'000'000));
    const absl::Status status =
        client_.Compile(Program::FromString(source), {.timeout = kPatience}).status();
    CHECK(absl::IsInvalidArgument(status) || absl::IsUnimplemented(status) ||
          absl::IsPermissionDenied(status))
        << source << ": " << status;
    return "bad programs";
  }

  const char* NewProgram() {
    const auto factor = static_cast<uint32_t>(random_());
    std::vector<uint32_t> values = Numbers(kWidth);
    const Buffer result =
        stream_.Launch(Compile(absl::Substitute(kStep, factor)), {Vector(values)})[0];
    Step(values, factor);
    Expect(result, Vector(values));
    return "new programs";
  }

  std::mt19937& random_;
  const Client client_;
  const Variable variable_;
  const Stream stream_ = client_.NewStream();
  const Executable step_ = Compile(absl::Substitute(kStep, kFactor));
  const Executable totals_ = Compile(kTotals);
  const Executable endless_ = Compile(kEndless);
  std::vector<uint32_t> state_ = Numbers(kWidth);
};

void Soak(uint32_t seed, absl::Duration pause) {
  std::mt19937 random(seed);
  while (!stopping) {
    absl::StatusOr<Client> client = Client::Connect();
    // Until there is a session, there is nothing to resume after a cut.
    if (absl::IsUnavailable(client.status())) continue;
    Visit visit(Must(std::move(client)), absl::StrCat("state of ", seed), random);
    std::cout << "sessions\n";
    while (!stopping && random() % kRoundsPerSession != 0) {
      std::cout << absl::StrCat(visit.Round(), "\n");
      absl::SleepFor(pause * std::uniform_real_distribution(0.0, 2.0)(random));
    }
  }
}

}  // namespace
}  // namespace yonder

int main(int argc, char** argv) {
  QCHECK_EQ(argc, 3) << "usage: soak_client SEED PAUSE_SECONDS";
  std::signal(SIGTERM, [](int) { yonder::stopping = true; });
  std::cout << std::unitbuf;
  yonder::Soak(std::stoul(argv[1]), absl::Seconds(std::stod(argv[2])));
}
