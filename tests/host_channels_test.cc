#include <optional>

#include "absl/strings/str_cat.h"
#include "tests/support.h"

namespace yonder::test {
namespace {

absl::Status Ignore(const HostMessage& /*message*/) { return absl::OkStatus(); }

// Answers each value that Converse asks with that value plus `step`.
HostChannels Adding(int32_t step) {
  const auto last = std::make_shared<int32_t>();
  HostChannels host;
  host.OnRecv("ask", [last](const HostMessage& message) {
    *last = IntIn(message.value);
    return absl::OkStatus();
  });
  host.OnSend(2, [last, step](const HostRequest&) { return Int(*last + step); });
  return host;
}

class Channels : public ClientTest {
 protected:
  using ClientTest::ClientTest;

  Launch Talk(int rounds, const HostChannels& host) {
    return stream.Launch(converse, {Int(rounds), Int(0)}, host);
  }

  const Executable converse = Must(client.Compile(Converse()));
};

TEST_F(Channels, MessagesSayWhereTheyComeFromAndKeepTheProgramsOrder) {
  std::vector<std::string> seen;
  uint64_t launch_id = 0;
  const auto note = [&](const HostRequest& transfer) {
    launch_id = transfer.launch;
    seen.push_back(absl::StrCat(transfer.name(), " ", transfer.channel_id, " ", transfer.index, " ",
                                transfer.shape, " ", transfer.attributes.at("note")));
  };
  HostChannels host;
  host.OnAnyRecv([&](const HostMessage& message) { return note(message), absl::OkStatus(); });
  host.OnAnySend([&](const HostRequest& request) { return note(request), Int(0); });
  const Launch launch = Talk(2, host);
  Must(launch.Done());
  EXPECT_EQ(launch_id, launch.id());
  EXPECT_EQ(seen, (std::vector<std::string>{"ask 1 0 s32[] kept", "answer 2 0 s32[] kept",
                                            "ask 1 1 s32[] kept", "answer 2 1 s32[] kept"}));
}

TEST_F(Channels, ConcurrentLaunchesNeverSeeEachOthersValues) {
  std::vector<Launch> launches(6);
  for (int i = 0; Launch& launch : launches) {
    launch = client.NewStream().Launch(converse, {Int(200), Int(0)}, Adding(++i));
  }
  for (int i = 0; const Launch& launch : launches) EXPECT_EQ(IntIn(launch[0]), 200 * ++i);
}

TEST_F(Channels, WorkInsideConditionalsAndWithSeveralOperands) {
  const Executable program = Must(client.Compile(Mlir(R"(
    func.func @main(%go: tensor<i1>, %x: I) -> I {
      %first = stablehlo.after_all : TOKEN
      %r = "stablehlo.if"(%go) ({
        %sent = "stablehlo.send"(%x, %go, %first) SEND(1)} : (I, tensor<i1>, TOKEN) -> TOKEN
        %a, %b, %last = "stablehlo.recv"(%sent) RECV(2)} : (TOKEN) -> (I, I, TOKEN)
        %difference = stablehlo.subtract %a, %b : I
        stablehlo.return %difference : I
      }, {
        stablehlo.return %x : I
      }) : (tensor<i1>) -> I
      return %r : I
    })")));
  std::vector<std::string> sent;
  HostChannels host;
  host.OnRecv(1, [&](const HostMessage& message) {
    sent.push_back(
        absl::StrCat(message.operand, "/", message.operand_count, " ", message.value.ToString()));
    return absl::OkStatus();
  });
  host.OnSend(2, [](const HostRequest& request) { return Int(request.operand == 0 ? 50 : 8); });
  EXPECT_EQ(IntIn(stream.Launch(program, {Scalar(false), Int(7)}, host)[0]), 7);
  const Launch launch = stream.Launch(program, {Scalar(true), Int(7)}, host);
  Must(launch.Done());
  EXPECT_EQ(IntIn(launch[0]), 42);
  EXPECT_EQ(sent, (std::vector<std::string>{"0/2 s32[] 7", "1/2 pred[] true"}));
}

TEST_F(Channels, CarryValuesAboveFourMebibytes) {
  constexpr int64_t kCount = 1'500'001;
  Tensor sent;
  HostChannels host;
  host.OnRecv(1,
              [&](const HostMessage& message) { return sent = message.value, absl::OkStatus(); });
  host.OnSend(2, [](const HostRequest&) { return Pattern(kCount, 9); });
  const Launch launch = stream.Launch(Must(client.Compile(Echo(kCount))), {Pattern(kCount)}, host);
  Must(launch.Done());
  EXPECT_EQ(sent, Pattern(kCount));
  EXPECT_EQ(Must(launch[0].Download()), Pattern(kCount, 9));
}

TEST_F(Channels, SixtyFourLaunchesParkWhileAnotherStreamComputes) {
  constexpr int kParked = 64;
  Gate parked(kParked);
  Gate released;
  std::vector<Launch> launches;
  for (int i = 0; i < kParked; ++i) {
    HostChannels host;
    host.OnAnyRecv(Ignore).OnAnySend([&, i](const HostRequest&) -> absl::StatusOr<Tensor> {
      parked.CountDown();
      YONDER_RETURN_IF_ERROR(released.Wait());
      return Int(i);
    });
    launches.push_back(client.NewStream().Launch(converse, {Int(1), Int(0)}, host));
  }
  EXPECT_EQ(parked.Wait(), absl::OkStatus());
  EXPECT_EQ(IntIn(Talk(50, Adding(1))[0]), 50);
  released.CountDown();
  for (int i = 0; i < kParked; ++i) {
    Must(launches[i].Done());
    EXPECT_EQ(IntIn(launches[i][0]), i);
  }
}

TEST_F(Channels, LaunchsHandlersComeBeforeTheClients) {
  EXPECT_TRUE(Fails(Talk(1, HostChannels().OnAnyRecv(Ignore)).Done(), kFailedPrecondition,
                    "channel 2 (\"answer\"), which has no handler"));
  EXPECT_TRUE(Fails(stream.Synchronize(), kFailedPrecondition, "no handler"));

  client.SetHostChannels(Adding(1));
  EXPECT_EQ(IntIn(Talk(3, {})[0]), 3);
  HostChannels host;
  host.OnAnySend([](const HostRequest&) { return Int(10); });
  EXPECT_EQ(IntIn(Talk(3, host)[0]), 10);
  host.OnSend("answer", [](const HostRequest&) { return Int(20); });
  EXPECT_EQ(IntIn(Talk(3, host)[0]), 20);
  host.OnSend(2, [](const HostRequest&) { return Int(30); });
  EXPECT_EQ(IntIn(Talk(3, host)[0]), 30);
}

TEST_F(Channels, HandlersFailureIsTheLaunchsAndSkipsLaterHandlers) {
  int asked = 0;
  HostChannels host;
  host.OnAnyRecv([](const HostMessage& message) {
    return message.index == 20 ? absl::DataLossError("disk on fire") : absl::OkStatus();
  });
  host.OnAnySend([&](const HostRequest&) { return Int(++asked); });
  const Launch launch = Talk(100, host);
  EXPECT_TRUE(Fails(launch.Done(), kDataLoss, "disk on fire"));
  EXPECT_TRUE(Fails(launch[0].Download(), kDataLoss, "disk on fire"));
  EXPECT_EQ(asked, 20);

  host.OnAnySend([](const HostRequest&) -> Tensor { throw std::runtime_error("no more data"); });
  EXPECT_TRUE(Fails(Talk(1, host).Done(), kUnknown, "no more data"));
  host.OnAnySend([](const HostRequest&) { return Pattern(2); });
  EXPECT_TRUE(Fails(Talk(1, host).Done(), kInvalidArgument, "s32[2]"));
}

TEST_F(Channels, ResultsAppearOnlyAfterTheSendsAreHandled) {
  Gate handling;
  Gate released;
  HostChannels host;
  host.ExpectPushes(2).OnRecv(1, [&](const HostMessage&) {
    handling.CountDown();
    return released.Wait();
  });
  const Launch launch = Talk(1, host);
  launch.Push(2, Int(5));
  Must(handling.Wait());
  const Future<Tensor> result = launch[0].Download();
  EXPECT_TRUE(Fails(result.Await(absl::Milliseconds(20)), kDeadlineExceeded));
  released.CountDown();
  EXPECT_EQ(IntIn(Must(result)), 5);
  Must(launch.Done());
}

TEST_F(Channels, CancelledLaunchEndsOnlyAfterItsHandlerReturns) {
  Gate handling;
  Gate released;
  HostChannels host = Adding(1);
  host.OnRecv(1, [&](const HostMessage&) { return handling.CountDown(), released.Wait(); });
  const Launch launch = Talk(1, host);
  Must(handling.Wait());
  launch.Cancel();
  EXPECT_TRUE(Fails(launch[0].Download(), kCancelled));
  EXPECT_FALSE(launch.Done().IsReady());
  released.CountDown();
  EXPECT_TRUE(Fails(launch.Done(), kCancelled));
}

TEST_F(Channels, RecvThatNobodyAnswersEndsAtItsDeadline) {
  LaunchOptions options = {.recv_timeout = absl::Milliseconds(20)};
  options.host.OnAnyRecv(Ignore).ExpectPushes("answer");
  EXPECT_TRUE(Fails(stream.Launch(converse, {Int(1), Int(0)}, options).Done(), kDeadlineExceeded));
}

TEST_F(Channels, SendThatWaitsForTheUsualRecvLeavesWithoutIt) {
  const Executable farewell = Must(client.Compile(Mlir(R"(
    func.func @main() -> I {
      %zero = stablehlo.constant dense<0> : I
      %first = stablehlo.after_all : TOKEN
      %r:2 = stablehlo.while(%x = %zero, %token = %first) : I, TOKEN
      cond {
        %rounds = stablehlo.constant dense<50> : I
        %more = stablehlo.compare LT, %x, %rounds : (I, I) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      } do {
        %sent = "stablehlo.send"(%x, %token) SEND(1) NAMED("ask")} : (I, TOKEN) -> TOKEN
        %y, %next = "stablehlo.recv"(%sent) RECV(2)} : (TOKEN) -> (I, TOKEN)
        stablehlo.return %y, %next : I, TOKEN
      }
      %last = "stablehlo.send"(%r#0, %r#1) SEND(3) NAMED("ask")} : (I, TOKEN) -> TOKEN
      return %r#0 : I
    })")));
  EXPECT_EQ(IntIn(stream.Launch(farewell, {}, Adding(1))[0]), 50);
}

TEST_F(Channels, PushedValuesComeFirstAndTheUnusedAreReported) {
  const Executable consume = Must(client.Compile(Consume()));
  HostChannels host;
  host.OnSend(2, [](const HostRequest& request) { return Int(100 + request.index); });
  Blockage blockage(stream);
  const Launch short_of_values = stream.Launch(consume, {Int(3)}, host);
  short_of_values.Push("answer", Int(1));
  short_of_values.Push(2, Int(2));
  const Launch misdirected = stream.Launch(consume, {Int(1)}, host);
  misdirected.Push("question", Int(1));
  EXPECT_TRUE(Fails(misdirected.Done(), kInvalidArgument, "\"question\""));
  blockage.Release();
  EXPECT_EQ(IntIn(short_of_values[0]), StepOnHost(StepOnHost(1, 2), 102));

  // The second value is long enough to be still on its way when the launch ends, and the third has
  // not left by then.
  Blockage again(stream);
  const Launch surplus = stream.Launch(consume, {Int(1)}, host);
  for (const Tensor& value : {Int(1), Pattern(2 << 20), Int(3)}) surplus.Push(2, value);
  again.Release();
  const LaunchReport report = Must(surplus.Done());
  ASSERT_EQ(report.unused.size(), 1);
  EXPECT_EQ(report.unused[0].channel_id, 2);
  EXPECT_EQ(report.unused[0].count, 2);
}

TEST_F(Channels, HandlerMayUseTheClientButNotWaitForItsOwnLaunch) {
  const Executable step = Must(client.Compile(Step()));
  const Stream other = client.NewStream();
  const Buffer earlier = stream.Upload(Int(4));
  stream.Assign(Own("rounds"), stream.Upload(Int(1)));
  Gate launched;
  Launch launch;
  HostChannels host;
  host.OnAnyRecv(Ignore).OnAnySend([&](const HostRequest&) {
    Must(launched.Wait());
    EXPECT_TRUE(Fails(launch.Done(), kFailedPrecondition));
    EXPECT_TRUE(Fails(launch[0].Download(), kFailedPrecondition));
    // A nested launch's handler is waited for by this one, so the later of the two waits fails.
    HostChannels nested = Adding(1);
    nested.OnRecv(1, [&](const HostMessage&) { return StatusOf(stream.Synchronize()); });
    EXPECT_TRUE(
        Fails(other.Launch(converse, {Int(1), Int(0)}, nested).Done(), kFailedPrecondition));
    return client.NewStream().Launch(step, {earlier, Own("rounds")})[0].Download().Await(kPatience);
  });
  launch = stream.Launch(converse, {Own("rounds"), Int(0)}, host);
  launched.CountDown();
  EXPECT_EQ(IntIn(launch[0]), 13);
  Must(launch.Done());
  StatusOf(other.Synchronize()).IgnoreError();
}

TEST_F(Channels, HandlerMayCloseOrDropItsClient) {
  for (const bool drop : {false, true}) {
    std::optional<Client> own = Must(Client::Connect(daemon.address()));
    Gate launched;
    HostChannels host = Adding(1);
    host.OnRecv(1, [&](const HostMessage&) {
      Must(launched.Wait());
      drop ? own.reset() : own->Close();
      return absl::OkStatus();
    });
    const Launch launch =
        own->NewStream().Launch(Must(own->Compile(Converse())), {Int(1), Int(0)}, host);
    launched.CountDown();
    EXPECT_TRUE(Fails(launch.Done(), kCancelled, "closed"));
  }
}

TEST_F(Channels, HostComputationGathersItsInputsAndSpreadsItsOutputs) {
  const Executable program = Must(client.Compile(Mlir(R"mlir(
    func.func @main(%x: I, %y: I) -> (I, I) {
      %t0 = stablehlo.after_all : TOKEN
      %t1 = "stablehlo.send"(%y, %t0) SEND(1) NAMED("f_dtoh_1")} : (I, TOKEN) -> TOKEN
      %t2 = "stablehlo.send"(%x, %t1) SEND(2) NAMED("f_dtoh_0")} : (I, TOKEN) -> TOKEN
      %b, %t3 = "stablehlo.recv"(%t2) RECV(3) NAMED("f_htod_1")} : (TOKEN) -> (I, TOKEN)
      %a, %t4 = "stablehlo.recv"(%t3) RECV(4) NAMED("f_htod_0")} : (TOKEN) -> (I, TOKEN)
      return %a, %b : I, I
    })mlir")));
  HostChannels host;
  host.OnHostCompute("f", 2, 2, [](const std::vector<Tensor>& inputs) {
    return std::vector{Int(IntIn(inputs[0]) / IntIn(inputs[1])),
                       Int(IntIn(inputs[0]) % IntIn(inputs[1]))};
  });
  const Launch launch = stream.Launch(program, {Int(17), Int(5)}, host);
  EXPECT_EQ(IntIn(launch[0]), 3);
  EXPECT_EQ(IntIn(launch[1]), 2);
}

TEST_F(Channels, ClusterFindsItsChannelsOnlyWhenItRuns) {
  const Cluster cluster =
      Must(client.Register(Consume(), CompileMode::kStrict, {.constant_parameters = {0}}));
  ASSERT_FALSE(cluster.description().compiled);
  EXPECT_TRUE(Fails(stream.Launch(cluster, {Int(2)}).Done(), kFailedPrecondition, "no handler"));

  const Launch launch = stream.Launch(cluster, {Int(2)}, HostChannels().ExpectPushes("answer"));
  launch.Push("answer", Int(5));
  launch.Push("answer", Int(6));
  EXPECT_EQ(IntIn(launch[0]), 21);
}

class NarrowChannels : public Channels {
 protected:
  NarrowChannels() : Channels(CrampedDaemon()) {}
};

TEST_F(NarrowChannels, PushesAndSendsFarBeyondTheCreditsArriveInOrder) {
  constexpr int kRounds = 300;
  std::vector<int32_t> sent;
  HostChannels host;
  host.ExpectPushes(2).OnRecv(1, [&](const HostMessage& message) {
    sent.push_back(IntIn(message.value));
    return absl::OkStatus();
  });
  const Launch launch = Talk(kRounds, host);
  for (int i = 1; i <= kRounds; ++i) launch.Push(2, Int(i));
  EXPECT_TRUE(Must(launch.Done()).unused.empty());
  EXPECT_EQ(Vector(sent), Pattern(kRounds));
}

}  // namespace
}  // namespace yonder::test
