// Compiling, signatures, compile modes, the cache and programs that span devices.
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/support.h"

namespace yonder::test {
namespace {

// Doubles a vector of any length. Each name is a program that the daemon has not seen.
Program Polymorphic(const std::string& name) {
  return Mlir(absl::StrCat("module @", name, R"( attributes {jax.uses_shape_polymorphism = true} {
    func.func public @main(%x: tensor<?xi32>) -> tensor<?xi32> {
      %y = stablehlo.add %x, %x : tensor<?xi32>
      return %y : tensor<?xi32>
    }
  })"));
}

class Programs : public ClientTest {
 protected:
  // Launches a Polymorphic program, checks its result, and returns whether it was evaluated.
  bool Evaluates(const Launchable& program, int64_t length) {
    const Launch launch = stream.Launch(program, {stream.Fill({length}, Int(21))});
    EXPECT_EQ(Must(launch[0].Download()), Vector(std::vector<int32_t>(length, 42)));
    return Must(launch.Done()).evaluated;
  }
  uint64_t NewCompilations() const { return CountersOf(daemon).compilations - compilations_; }

 private:
  const uint64_t compilations_ = CountersOf(daemon).compilations;
};

TEST_F(Programs, DescriptionHasTheSignatureAndTheChannelTable) {
  const Executable converse = Must(client.Compile(Converse()));
  const ProgramDescription& description = converse.description();
  EXPECT_TRUE(description.compiled);
  ASSERT_EQ(description.parameters.size(), 2);
  EXPECT_EQ(description.results.at(0).shape, Int(0).shape());
  EXPECT_EQ(description.memory.argument_bytes, 8);
  ASSERT_EQ(description.channels.size(), 2);
  for (const Channel& channel : description.channels) {
    EXPECT_EQ(channel.name(), channel.id == 1 ? "ask" : "answer");
    EXPECT_EQ(channel.direction == Channel::Direction::kHostRecv, channel.id == 1);
  }
}

TEST_F(Programs, BadOnesGetErrorsThatNameTheCauseAndTheSessionGoesOn) {
  EXPECT_TRUE(Fails(client.Compile(Program::FromFile("absent.mlir")), kNotFound, "absent.mlir"));
  EXPECT_TRUE(Fails(client.Compile(Program::FromString("")), kInvalidArgument, "empty"));
  EXPECT_TRUE(Fails(client.Compile(Mlir("func.func @main() {\n  oops\n}")), kInvalidArgument, "2"));
  EXPECT_TRUE(Fails(client.Compile(Step(), {.devices = {-1}}), kInvalidArgument, "negative"));
  EXPECT_TRUE(Fails(client.Compile(Step(), {.timeout = absl::ZeroDuration()}), kDeadlineExceeded));

  const Executable step = Must(client.Compile(Step()));
  EXPECT_TRUE(Fails(stream.Launch(step, {Int(1)}).Done(), kInvalidArgument, "2"));
  EXPECT_TRUE(Fails(stream.Launch(step, {Int(1), Scalar(1.0F)}).Done(), kInvalidArgument, "f32[]"));
  EXPECT_EQ(IntIn(stream.Launch(step, {Int(1), Int(1)})[0]), 4);
}

TEST_F(Programs, SourceMayExceedOneMessage) {
  const Program padded = Mlir(absl::StrCat("// ", std::string(5 << 20, '.'), R"(
    func.func @main(%x: I) -> I {
      return %x : I
    })"));
  EXPECT_EQ(IntIn(stream.Launch(Must(client.Compile(padded)), {Int(3)})[0]), 3);
}

TEST_F(Programs, ClusterCompilesOncePerSignature) {
  const Cluster cluster = Must(client.Register(Polymorphic("strict")));
  for (const int64_t length : {2, 3, 2, 3}) EXPECT_FALSE(Evaluates(cluster, length));
  const Executable fixed = Must(client.CompileFor(Polymorphic("strict"), {Pattern(3).shape()}));
  EXPECT_EQ(fixed.description().results.at(0).shape, Pattern(3).shape());
  EXPECT_EQ(NewCompilations(), 2);
}

TEST_F(Programs, ConstantArgumentsAreKeyedByValue) {
  const Cluster cluster =
      Must(client.Register(Step(), CompileMode::kStrict, {.constant_parameters = {0}}));
  for (const int32_t a : {1, 2, 1}) {
    EXPECT_EQ(IntIn(stream.Launch(cluster, {Int(a), Int(a + 5)})[0]), StepOnHost(a, a + 5));
  }
  EXPECT_EQ(IntIn(stream.Launch(cluster, {stream.Upload(Int(2)), Int(0)})[0]), 6);
  EXPECT_EQ(NewCompilations(), 2);
}

TEST_F(Programs, EqualRequestsThatArriveTogetherCompileOnce) {
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([this] {
      const Client other = Must(Client::Connect(daemon.address()));
      EXPECT_EQ(other.Compile(Increment(4321)).status(), absl::OkStatus());
    });
  }
  threads.clear();
  EXPECT_EQ(NewCompilations(), 1);
}

TEST_F(Programs, LazyClusterCompilesOnTheSecondRequestUntilItIsMegamorphic) {
  const Cluster cluster = Must(client.Register(Polymorphic("lazy"), CompileMode::kLazy));
  EXPECT_FALSE(Evaluates(cluster, 1));
  for (int64_t length = 2; length <= 11; ++length) {
    EXPECT_TRUE(Evaluates(cluster, length));
    EXPECT_FALSE(Evaluates(cluster, length));
  }
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(Evaluates(cluster, 12));
  EXPECT_FALSE(Evaluates(cluster, 5));
  EXPECT_EQ(NewCompilations(), 11);
}

TEST_F(Programs, RejectedSignaturesDoNotMakeAClusterMegamorphic) {
  const Cluster cluster = Must(client.Register(Polymorphic("mistaken"), CompileMode::kLazy));
  for (int64_t length = 1; length <= 13; ++length) {
    const Buffer floats = stream.Fill({length}, Scalar(1.0F));
    for (int i = 0; i < 2; ++i) {
      EXPECT_TRUE(Fails(stream.Launch(cluster, {floats}).Done(), kInvalidArgument, "f32"));
    }
  }
  EXPECT_TRUE(Evaluates(cluster, 1));
  EXPECT_FALSE(Evaluates(cluster, 1));
}

TEST_F(Programs, AsyncClusterIsEvaluatedHostChannelsIncludedUntilItsCompileEnds) {
  const CompileOptions options = {.constant_parameters = {0}};
  const Cluster cluster = Must(client.Register(Consume(), CompileMode::kAsync, options));
  HostChannels host;
  host.OnAnySend([](const HostRequest&) { return Int(1); });
  const auto evaluates = [&] {
    const Launch launch = stream.Launch(cluster, {Int(3)}, host);
    EXPECT_EQ(IntIn(launch[0]), 13);
    return Must(launch.Done()).evaluated;
  };
  EXPECT_TRUE(evaluates());
  Must(client.CompileFor(Consume(), {Int(3)}, options));  // Joins the compile in the background.
  EXPECT_FALSE(evaluates());
  EXPECT_EQ(NewCompilations(), 1);
}

TEST_F(Programs, SingleOpsCompileOnDemand) {
  const Tensor matrix = Must(Tensor::FromValues<float>({2, 2}, {1, 2, 3, 4}));
  const Buffer product = stream.Op("MatMul", {matrix, matrix}, {{"transpose_b", true}})[0];
  EXPECT_EQ(Must(product.Download()).ToString(), "f32[2,2] {{5, 11}, {11, 25}}");
  EXPECT_EQ(Must(stream.Op("Sum", {product, Int(0)})[0].Download()).ToString(), "f32[2] {16, 36}");
  EXPECT_FALSE(StatusOf(stream.Op("NoSuchOp", {matrix})[0].Download()).ok());
}

TEST_F(Programs, BoundedResultComesBackAtItsRealSize) {
  const Executable program = Must(client.Compile(Program::FromString(R"(HloModule prefix
    ENTRY main {
      x = s32[8] parameter(0)
      size = s32[] parameter(1)
      ROOT prefix = s32[<=8] set-dimension-size(x, size), dimensions={0}
    })")));
  const Buffer result = stream.Launch(program, {Pattern(8), Int(3)})[0];
  EXPECT_EQ(Must(result.shape()), Pattern(3).shape());
  EXPECT_EQ(Must(result.Download()), Pattern(3));
}

TEST(Cache, RestartedDaemonCompilesNothingAndItsLoopsStillRun) {
  Daemon daemon;
  for (const bool restarted : {false, true}) {
    const Client client = Must(Client::Connect(daemon.address()));
    HostChannels host;
    host.OnAnySend([](const HostRequest&) { return Int(1); });
    const Executable consume = Must(client.Compile(Consume()));
    EXPECT_EQ(IntIn(client.NewStream().Launch(consume, {Int(4)}, host)[0]), 40);
    EXPECT_EQ(CountersOf(daemon).compilations, restarted ? 0 : 1);
    EXPECT_EQ(CountersOf(daemon).disk_cache_hits, restarted ? 1 : 0);
    if (!restarted) daemon.Restart();
  }
}

class Devices : public ClientTest {
 protected:
  // Each replica sends its argument and receives a term, and all get the sum of both.
  const Executable sum = Must(client.Compile(Mlir(R"(
    func.func @main(%x: I) -> I {
      %first = stablehlo.after_all : TOKEN
      %sent = "stablehlo.send"(%x, %first) SEND(1)} : (I, TOKEN) -> TOKEN
      %term, %last = "stablehlo.recv"(%sent) RECV(2)} : (TOKEN) -> (I, TOKEN)
      %own = stablehlo.add %x, %term : I
      %total = "stablehlo.all_reduce"(%own) ({
        ^bb0(%a: I, %b: I):
          %c = stablehlo.add %a, %b : I
          stablehlo.return %c : I
      }) {replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (I) -> I
      return %total : I
    })"),
                                             {.devices = {0, 1}, .replicas = 2}));
  const Stream second = client.NewStream(1);
};

TEST_F(Devices, BuffersCopyBetweenThem) {
  const Buffer copy = second.Copy(stream.Upload(Pattern(100)));
  EXPECT_EQ(Must(copy.Describe()).device, 1);
  EXPECT_EQ(Must(copy.Download()), Pattern(100));
}

TEST_F(Devices, LaunchSpansThemAndSucceedsAfterOneThatFailedOnOneDevice) {
  for (const bool fail : {true, false}) {
    HostChannels host;
    host.OnRecv(1, [](const HostMessage& message) {
      EXPECT_EQ(IntIn(message.value), message.device + 1);
      return absl::OkStatus();
    });
    host.OnSend(2, [fail](const HostRequest& request) -> absl::StatusOr<Tensor> {
      if (fail && request.device == 1) return absl::AbortedError("only the second");
      return Int(request.device == 0 ? 10 : 100);
    });
    const Launch launch = stream.Launch(sum, {Int(1), second.Upload(Int(2))}, host);
    if (fail) {
      EXPECT_TRUE(Fails(launch.Done(), kAborted, "only the second"));
      continue;
    }
    ASSERT_EQ(launch.size(), 2);
    for (int device = 0; device < 2; ++device) {
      EXPECT_EQ(IntIn(launch[device]), 113);
      EXPECT_EQ(Must(launch[device].Describe()).device, device);
    }
  }
}

TEST_F(Devices, TwoSessionsPartitionProgramsOverThemInOppositeOrders) {
  const Program total = Program::FromString(R"(HloModule total
    add {
      a = s32[] parameter(0)
      b = s32[] parameter(1)
      ROOT sum = s32[] add(a, b)
    }
    ENTRY main {
      x = s32[8] parameter(0), sharding={devices=[2]<=[2]}
      zero = s32[] constant(0)
      ROOT total = s32[] reduce(x, zero), dimensions={0}, to_apply=add, sharding={replicated}
    })");
  const Client other = Must(Client::Connect(daemon.address()));
  const std::vector<std::pair<Stream, Executable>> sessions = {
      {stream, Must(client.Compile(total, {.devices = {0, 1}}))},
      {other.NewStream(1), Must(other.Compile(total, {.devices = {1, 0}}))}};
  std::vector<Launch> launches;
  for (int i = 0; i < 50; ++i) {
    for (const auto& [on, program] : sessions) {
      launches.push_back(on.Launch(program, {Pattern(4), Pattern(4, 4)}));
    }
  }
  for (const Launch& launch : launches) EXPECT_EQ(IntIn(launch[1]), 28);
}

}  // namespace
}  // namespace yonder::test
